"""Everything that decides a run's results. The defaults are the paper's."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import wr_jax as wr
from wr_jax.experiments.errors import UserError, flag, require

Paper = Literal["cifar100", "caltech101", "imagenette"]
LARGE_SIZE = (300, 200)
PAPER_SIZES = {"cifar100": (32, 32), "caltech101": LARGE_SIZE, "imagenette": LARGE_SIZE}
LAYERS: tuple[str, ...] = ("conv2d", "conv2d_1", "conv2d_2", "conv2d_3", "dense", "dense_1")
AUTO_RATES = ("dense=1.0", "dense_1=1.0")

Method = Literal[
    "weights_reset", "shrink_and_perturb", "knowledge_evolution", "selective_reinit", "redo", "continual_backprop"
]
_BY_RATE = ("reset", "every", "stop_epoch", "fade_epoch", "fade_over")
_OPTIONS = {
    "weights_reset": _BY_RATE,
    "shrink_and_perturb": (*_BY_RATE, "shrink", "perturb"),
    "knowledge_evolution": _BY_RATE,
    "selective_reinit": _BY_RATE,
    "redo": ("every", "stop_epoch", "tau"),
    "continual_backprop": ("replacement_rate",),
}


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Which images, at what size, split how."""

    data: str
    """digits; cifar100, caltech101 or imagenette (with the extra `tfds`); or a folder of class folders."""
    paper: Paper | None = None
    """Says that the folder is this data set: sets its image size, its split and the figures to compare with."""
    image_size: tuple[int, ...] | None = None
    """Height and width, or one number for both. By default the images' own, if most share one of at most 60,000
    pixels; else 300 200."""
    test_share: float | None = None
    """For a folder that is not split: the share of each class to test on. 0.2 by default."""
    train_per_class: int | None = None
    """For a folder that is not split: the number of images of each class to train on."""
    train_list: str | None = None
    """For a folder that is not split: a text file that names the training images, as class/file, one a line."""
    split_seed: int = 0
    """The seed of the splits and of the label noise."""
    label_noise: float = 0.0
    """The share of training labels to redraw at random."""

    def __post_init__(self) -> None:
        size, share, count = self.image_size, self.test_share, self.train_per_class
        require(size is None or len(size) in (1, 2), "image_size", size, "one number, or a height and a width")
        require(size is None or 1 <= min(size) <= max(size) <= 1024, "image_size", size, "from 1 to 1024 a side")
        require(share is None or 0 < share < 1, "test_share", share, "between 0 and 1")
        require(count is None or count >= 1, "train_per_class", count, "at least 1")
        require(0 <= self.split_seed < 2**31, "split_seed", self.split_seed, "from 0 to 2**31 - 1")
        require(0 <= self.label_noise <= 1, "label_noise", self.label_noise, "from 0 to 1")
        object.__setattr__(self, "image_size", size and (size[0], size[-1]))
        if len(self.split_options) > 1:
            raise UserError(f"{' and '.join(self.split_options)} each choose the split. Give one of them.")
        if self.paper and self.data in (*PAPER_SIZES, "digits") and self.paper != self.data:
            raise UserError(f"--paper {self.paper} is for a folder of that data set, but --data is {self.data}.")

    @property
    def split_options(self) -> list[str]:
        """The options given that choose a split."""
        names = ("test_share", "train_per_class", "train_list")
        return [flag(name) for name in names if getattr(self, name) is not None]

    def check_paths(self, out: Path) -> None:
        """Refuses a name that is also a folder of images, and results inside the data, which would become a class."""
        folder = Path(self.data).expanduser()
        if self.data not in (*PAPER_SIZES, "digits"):
            if out.resolve().is_relative_to(folder.resolve()):
                raise UserError(f"--out {out} is inside --data {self.data}. Choose a folder outside it.")
        elif any(folder.glob("*/*")) and not any(folder.rglob("config.json")):  # An --out may have that name.
            raise UserError(
                f"--data {self.data} names both a data set and a folder here. For the folder, write ./{self.data}. "
                "For the data set, run the command from another folder."
            )

    @property
    def published_as(self) -> str | None:
        """Which of the paper's data sets this is."""
        return self.data if self.data in PAPER_SIZES else self.paper


@dataclasses.dataclass(frozen=True)
class Training:
    """How to train, apart from the resets."""

    seed: int = 0
    """The seed of the first weights, the shuffles, the noise and the resets."""
    width: int = 512
    """Units in the layer `dense`."""
    batch_size: int = 32
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: float = 1e-4
    weight_decay: float = 0.0
    """Decoupled: each step shrinks the weights by this times the learning rate."""
    dropout_dense: float = 0.0
    """Dropout before `dense`."""
    dropout: float = 0.0
    """Dropout before `dense_1`."""
    gaussian_dropout: float = 0.0
    """Gaussian dropout before `dense_1`."""
    gaussian_noise: float = 0.0
    """The standard deviation of noise added before `dense_1`."""
    l1l2: float = 0.0
    """The factor of L1 and L2 penalties on the kernels, biases and outputs of both dense layers."""
    bfloat16: bool = False
    """Run the convolutions in bfloat16, which is faster on recent hardware. The weights stay float32."""
    patience: int | None = None
    """Stop after this many epochs with no new lowest validation loss, but not while the rates still fade. `train`
    keeps the best weights. `search` counts from the last reset too, and takes 15 by default."""
    validation_share: float = 0.1
    """For --reset auto, --patience and `search`: the share of each training class held out, unless there is
    `test` and `val`."""

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(Training)):
            value = getattr(self, name)
            if name in ("width", "batch_size", "patience"):
                require(value is None or value >= 1, name, value, "at least 1")
            elif "dropout" in name:
                require(0 <= value < 1, name, value, "at least 0 and under 1")
            elif name in ("weight_decay", "gaussian_noise", "l1l2"):
                require(0 <= value < math.inf, name, value, "at least 0, and finite")
        require(0 <= self.seed < 2**31, "seed", self.seed, "from 0 to 2**31 - 1")
        require(0 < self.learning_rate < math.inf, "learning_rate", self.learning_rate, "above 0, and finite")
        require(0 < self.validation_share < 1, "validation_share", self.validation_share, "between 0 and 1")


@dataclasses.dataclass(frozen=True)
class Resets:
    """What to reset, how and when."""

    reset: tuple[str, ...] = ()
    """auto needs no tuning: the dense layers' rates fade over the run, and the best weights by validation loss are
    kept. Or layers and their rates, such as the paper's: dense=1.0 dense_1=1.0. The others are conv2d and conv2d_1 to
    conv2d_3."""
    every: int = 1
    """Epochs from one reset to the next."""
    stop_epoch: int | None = None
    """No resets once this many epochs are complete."""
    fade_epoch: int | None = None
    """Once this many epochs are complete, the rates fall in a line, to 0 at --stop-epoch."""
    fade_over: int | None = None
    """The rates fade as those of --reset auto do in a run of this many epochs."""
    restart: bool = False
    """Replaced weights also lose their optimizer history."""
    method: Method = "weights_reset"
    """redo and continual_backprop act on every hidden layer, and take no --reset."""
    shrink: float | None = None
    """For shrink_and_perturb: the factor of the old weights."""
    perturb: float | None = None
    """For shrink_and_perturb: the factor of the fresh ones."""
    tau: float = 0.1
    """For redo: a unit is dormant at this share of its layer's mean activity."""
    replacement_rate: float = 1e-4
    """For continual_backprop: the share of mature units to replace at each step."""

    def __post_init__(self) -> None:
        stop, fade = self.stop_epoch, self.fade_epoch
        require(1 <= self.every < 2**31, "every", self.every, "at least 1")
        require(stop is None or 0 <= stop < 2**31, "stop_epoch", stop, "from 0 to 2**31 - 1")
        require(fade is None or 0 <= fade < (stop or 0), "fade_epoch", fade, "at least 0, with a later --stop-epoch")
        require(self.fade_over is None or 2 <= self.fade_over < 2**31, "fade_over", self.fade_over, "at least 2")
        if fade is not None and (self.fade_over or self.is_auto):
            raise UserError("--reset auto and --fade-over have their own fade, so they take no --fade-epoch.")
        require(not self.is_auto or self.method == "weights_reset", "reset", "auto", f"rates, for {self.method}")
        require(0 <= (self.shrink or 0) <= 1, "shrink", self.shrink, "from 0 to 1")
        require(0 <= (self.perturb or 0) < math.inf, "perturb", self.perturb, "at least 0, and finite")
        require(0 <= self.tau < 1, "tau", self.tau, "at least 0 and under 1")
        require(0 <= self.replacement_rate <= 1, "replacement_rate", self.replacement_rate, "from 0 to 1")

        given = [field.name for field in dataclasses.fields(Resets) if getattr(self, field.name) != field.default]
        takes = _OPTIONS[self.method]
        if unused := [name for name in given if name not in (*takes, "method", "restart")]:
            raise UserError(f"--method {self.method} takes no {flag(unused[0])}.")
        needs = [name for name in ("reset", "shrink", "perturb") if name in takes and name not in given]
        if given and needs:
            cause = f"--method {self.method}" if "method" in given else flag(given[0])
            raise UserError(f"{cause} needs {' and '.join(map(flag, needs))}.")

        if self.is_auto:
            return
        # One spelling for one configuration. With every rate at 0, the other options do nothing.
        object.__setattr__(self, "reset", tuple(f"{k}={v}" for k, v in sorted(self.rates.items()) if v))
        for name in given if "reset" in given and not self.reset else ():
            object.__setattr__(self, name, getattr(Resets, name))

    @property
    def is_auto(self) -> bool:
        """Whether `Config.for_run` has yet to choose the resets."""
        return self.reset == ("auto",)

    @property
    def fade_end(self) -> int | None:
        """With `fade_over`, the number of completed epochs at which the rates are 0."""
        return self.fade_over and wr.fading_rate(self.fade_over).stop_epoch

    @property
    def in_optimizer(self) -> bool:
        """Whether the resets happen in the optimizer's update. The paper's own happen between epochs."""
        return self.restart or self.method != "weights_reset"

    @property
    def rates(self) -> dict[str, float]:
        """`reset` as a mapping."""
        rates = {}
        for item in self.reset:
            layer, _, text = item.partition("=")
            try:
                rate = float(text)
            except ValueError:
                raise UserError(f"--reset takes auto alone, or LAYER=RATE such as dense=1.0, not {item!r}.") from None
            require(layer in LAYERS, "reset", item, f"a rate for one of {', '.join(LAYERS)}")
            require(0 <= rate <= 1, "reset", item, "a rate from 0 to 1")
            require(layer not in rates, "reset", " ".join(self.reset), f"one rate for {layer}")
            rates[layer] = rate
        return rates


@dataclasses.dataclass(frozen=True)
class Config(Training, Resets):
    """How to train. The number of epochs is not here: a longer run continues a shorter one."""

    def __post_init__(self) -> None:
        Training.__post_init__(self)
        Resets.__post_init__(self)
        if not (self.patience or self.is_auto) and self.validation_share != Config.validation_share:
            raise UserError("--validation-share is for early stopping, so it needs --patience or --reset auto.")

    def steps_for(self, examples: int) -> int:
        """The number of updates in an epoch of that many examples."""
        return math.ceil(examples / self.batch_size)

    def for_run(self, epochs: int) -> "Config":
        """With `auto` written out for a run of this length."""
        if not self.is_auto:
            return self
        require(epochs >= 2, "epochs", epochs, "at least 2 for --reset auto")
        over, patience = self.fade_over or epochs, self.patience or self.fade_over or epochs
        return dataclasses.replace(self, reset=AUTO_RATES, fade_over=over, patience=patience)

    def refuse_idle(self, epochs: int) -> None:
        """Raises if the run could end, or its resets stop, before the first reset."""
        if "every" not in _OPTIONS[self.method] or not (self.reset or self.in_optimizer):
            return
        ends = {
            "epochs": max(epochs, 2),  # One epoch is a trial, to be continued.
            "stop_epoch": self.stop_epoch,
            "fade_over": self.fade_end,
            "patience": self.patience + 1 if self.patience and not self.fade_over else None,
        }
        for name, end in ends.items():
            if end is not None and end <= self.every:
                raise UserError(
                    f"The first reset is due after epoch {self.every}, which is too late for {flag(name)} "
                    f"{getattr(self, name, epochs)}. Raise that{', or lower --every' * (self.every > 1)}."
                )


def options_of(config: Any) -> Iterator[str]:
    """The words of a command line that give `config`."""
    for field in dataclasses.fields(config):
        if (value := getattr(config, field.name)) != field.default:
            yield flag(field.name)
            yield from () if value is True else map(str, value if isinstance(value, tuple) else [value])


def from_json(kind: Any, fields: Mapping[str, Any]) -> Any:
    """A configuration from its `dataclasses.asdict`, read back from JSON."""
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})
