"""The paper's network and experiments, behind the `wr-jax` command. Needs the extra `experiments`."""
