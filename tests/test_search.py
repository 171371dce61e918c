import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from support import HE, KEY, network

import wr_jax as wr
from wr_jax.search import SearchFileError, Setting, find_setting, load_result

LAYERS = ["stem", "body", "head"]


def likes_the_head(setting, epochs, seed):
    """Best when the head alone is reset, at rate 0.7, every other epoch."""
    rates = {layer: setting.starts.get(layer, 0) for layer in LAYERS}
    loss = abs(rates["head"] - 0.7) + rates["body"] + rates["stem"] + abs(setting.every - 2) / 10
    return [1 + loss] * epochs


def test_it_improves_on_its_opening_guesses_and_never_repeats_a_setting():
    result = find_setting(likes_the_head, LAYERS, epochs=20, trials=25)

    assert result.trials[0].setting == Setting({}) and len({str(trial.setting) for trial in result.trials}) == 25
    assert list(result.best.setting.rates) == ["head"]
    assert result.best.loss < min(trial.loss for trial in result.trials[:6]) - 0.4


def test_it_opens_with_the_fading_rate_and_can_find_small_rates():
    def likes_a_little(setting, epochs, seed):
        return [abs(math.log((setting.starts.get("head", 0) + 1e-4) / 0.02))] * epochs

    result = find_setting(likes_a_little, ["head"], epochs=20, trials=30)

    assert result.trials[1].setting == Setting({"head": wr.fading_rate(20)}, 1, 18)
    assert result.best.setting.starts == {"head": 0.02}
    assert {trial.setting.fade and trial.setting.fade.epochs for trial in result.trials[6:]} == {None, 20}
    plain = find_setting(likes_a_little, ["head"], epochs=20, trials=10, fades=False)
    assert all(type(rate) is float for trial in plain.trials for rate in trial.setting.rates.values())


def test_a_file_gives_the_result_back_and_one_of_release_0_2_goes_on(tmp_path):
    result = find_setting(
        lambda setting, *_: [2 - bool(setting.fade)] * 9,
        LAYERS,
        epochs=9,
        steps_per_epoch=5000,
        trials=4,
        file=tmp_path / "new",
    )
    old = shutil.copy(Path(__file__).parents[1] / "results/search/1e-3/trials.json", tmp_path)
    stored, arguments = load_result(old), json.loads(Path(old).read_text())["search"]

    longer = find_setting(likes_the_head, trials=len(stored.trials) + 4, file=old, **arguments)

    assert load_result(tmp_path / "new") == result and len(result.rematches) == 3
    assert result.best.setting.fade == wr.fading_rate(9, steps_per_epoch=5000)
    assert str(stored.best.setting) == "dense=0.6 dense_1=0.6, every 1, stop_epoch 19"
    assert longer.trials[:-4] == stored.trials


def test_a_setting_that_loses_early_and_wins_late_is_cut_only_once_it_is_spent():
    def train(setting, epochs, seed):
        for epoch in range(1, epochs + 1):
            if not setting.rates:
                yield 2 + abs(epoch - 4) / 10
            else:
                yield 3 + epoch / 100 if epoch <= setting.stop_epoch else 1

    plain, first = find_setting(train, LAYERS, epochs=80, trials=2, patience=5).trials

    assert (plain.epoch, len(plain.losses)) == (4, 80)
    assert (first.epoch, first.loss, len(first.losses)) == (73, 1, 78)


def test_no_resets_wins_plainly_when_a_setting_is_better_only_before_its_first_reset():
    result = find_setting(lambda setting, *_: [0.9, 2, 2, 2] if setting.rates else [1, 2, 2, 2], LAYERS, epochs=4)

    assert result.best.setting == Setting({}) and "No resets is best" in str(result)


def test_a_late_gain_that_every_setting_has_is_not_put_down_to_resets():
    def train(setting, epochs, seed):
        return ((1 + epoch / 1000 if epoch < 40 else 0.5) + 0.1 * bool(setting.rates) for epoch in range(epochs))

    assert find_setting(train, LAYERS, epochs=80, trials=4).best.setting == Setting({})


def test_a_leader_that_was_lucky_loses_to_no_resets():
    def train(setting, epochs, seed):
        return [1 + bool(setting.rates) * (0.1 if seed == 2 else -0.1)] * epochs

    result = find_setting(train, LAYERS, epochs=9, trials=3)

    assert result.ranked[0].setting.rates and result.best.setting == Setting({})
    assert "1.1000 against 1.0000" in str(result) and "won 2 of 3" in str(result)


def test_diverging_trials_lose_and_do_not_stop_the_search(tmp_path):
    def train(setting, epochs, seed):
        yield from [1.0 if list(setting.rates) == ["head"] else math.nan] * epochs

    result = find_setting(train, ["body", "head"], epochs=9, trials=12, file=tmp_path / "search.json")

    assert result.best.loss == 1 and len(result.trials[0].losses) == 1
    assert str(find_setting(None, ["body", "head"], epochs=9, trials=12, file=tmp_path / "search.json")) == str(result)


def test_an_interrupted_search_resumes_to_the_same_trials(tmp_path):
    calls, options = [], {"epochs": 20, "trials": 12, "file": tmp_path / "new" / "search.json"}

    def train(setting, epochs, seed):
        calls.append(setting)
        if len(calls) in (6, 10):
            raise KeyboardInterrupt
        return likes_the_head(setting, epochs, seed)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            find_setting(train, LAYERS, **options)

    assert find_setting(train, LAYERS, **options) == find_setting(likes_the_head, LAYERS, epochs=20, trials=12)
    assert len(calls) == 12 + 6 + 2


def test_it_ends_when_every_setting_has_been_tried():
    assert len(find_setting(likes_the_head, ["head"], epochs=2, trials=50).trials) <= 1 + 2 * 12  # Rates, faded or not.


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2}', '{"format": 1, "search": {"layers": ["x"]}, "trials": [1]}']
)
def test_a_foreign_file_is_refused_and_left_alone(text, tmp_path):
    (file := tmp_path / "notes.json").write_text(text)

    with pytest.raises(SearchFileError, match=r"notes\.json"):
        find_setting(likes_the_head, LAYERS, epochs=5, file=file)
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (0.5, "returned 0.5"),
        (np.array(0.5), "returned"),
        ([1], "gave 1"),
        (iter([1] * 6), "gave more"),
        ({"loss": [1]}, "returned"),
        ([1] * 6, "gave more"),
        ([(1, 2)], "one"),
    ],
)
def test_a_training_function_that_gives_something_else_is_told_so(returned, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_setting(lambda *_: returned, LAYERS, epochs=5)


def test_the_printed_lines_run():
    result = find_setting(lambda setting, *_: [2 - bool(setting.fade)] * 9, ["body", "head"], epochs=9, trials=4)
    scope = {
        "optax": optax,
        "wr": wr,
        "optimizer": optax.sgd(1),
        "initializers": HE,
        "rng": KEY,
        "batches_per_epoch": 3,
    }

    exec("\n".join(line.strip() for line in str(result).splitlines()[-3:]), scope)

    assert scope["rates"] == result.best.setting.rates and jax.tree.leaves(scope["tx"].init(network()))
