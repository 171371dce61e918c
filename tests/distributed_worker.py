"""One of the two processes of `test_sharding.py`. Arguments: the coordinator's address, and this process's number."""

import sys


def main(address, number):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

    import numpy as np
    import optax
    from support import HE, transformation
    from test_sharding import COLLECTIVES, train

    import wr_jax as wr

    def assert_matches(sharded, whole):
        assert sharded.sharding.is_equivalent_to(weights.sharding, 2) and not sharded.is_fully_addressable
        for shard in sharded.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(whole)[shard.index])

    whole, key = np.ones((64, 32), "f4"), jax.random.key(0)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), jax.P("x"))
        weights = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        program = jax.jit(lambda w: wr.reset(w, key, 0.5, HE)).lower(weights).compile().as_text()
        assert not COLLECTIVES.search(program) and "[64,32]" not in program
        assert_matches(wr.reset(weights, key, 0.5, HE), wr.reset(whole, key, 0.5, HE))
        timing = {"step": np.int32(3), "steps_per_epoch": 3}
        assert_matches(*(wr.reset_if_due(w, key, 0.5, HE, **timing) for w in (weights, whole)))
        assert_matches(*(train(optax.chain(optax.sgd(0.5), transformation(0.5)), w) for w in (weights, whole)))
        restarting = wr.with_restart(optax.adam(0.01), transformation(0.5))
        assert_matches(*(train(restarting, w) for w in (weights, whole)))

    print("all checks passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
