import json
from statistics import fmean, stdev

import pytest

from rslossbench.analysis.aggregation import AggregatedRow, SuiteMethodName, group_by_seed
from rslossbench.storage.record import RunRecord

from report_helpers import write_fake_run, write_fake_seed_runs


def make_run(method_id=None, **options):
    path = write_fake_run(**options)
    metadata = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(metadata | {"method_id": method_id}))
    return RunRecord(path)


def get_seeds(runs):
    return [[run.metadata.config.seed for run in group.runs] for group in group_by_seed(runs, {})]


def count_sweeps(runs, names=None):
    return len({group.sweep_key for group in group_by_seed(runs, names or {})})


@pytest.mark.parametrize("overrides", [{"loss": "moved.py:loss"}, {"option_added_later": 1}])
@pytest.mark.parametrize(("method_id", "expected"), [("m", [[0, 1]]), (None, [[0], [1]])])
def test_group_by_seed_prefers_method_id_to_settings(overrides, method_id, expected):
    assert get_seeds([make_run(method_id, seed=1, **overrides), make_run(method_id, seed=0)]) == expected


def test_group_by_seed_separates_method_ids_with_equal_settings():
    assert get_seeds([make_run("a", seed=0), make_run("b", seed=1)]) == [[0], [1]]


def test_group_by_seed_keeps_tested_run_of_duplicate_seed():
    tested_run = make_run(dataset="a.toml")
    [group] = group_by_seed([tested_run, make_run(dataset="b.toml", test=None)], {})
    assert group.runs == [tested_run]


@pytest.mark.parametrize(("content_hash", "expected"), [("original", 1), ("edited", 2)])
@pytest.mark.parametrize("file_type", ["loss", "term", "weights"])
def test_sweep_key_depends_on_file_content_not_path(file_type, content_hash, expected):
    def make_candidate(path, lr, content_hash):
        loss, identity = f"{path}.py:loss", {"source": content_hash}
        options = {
            "loss": {"loss": loss, "provenance": {"loss": identity}},
            "term": {"loss": f"ce+2*{loss}", "provenance": {"loss": {"ce": {}, loss: identity}}},
            "weights": {"weights": f"{path}.pt", "provenance": {"weights": content_hash}},
        }
        return make_run(str(lr), lr=lr, **options[file_type])

    assert (
        count_sweeps([make_candidate("/a/x", 0.1, "original"), make_candidate("/b/y", 0.2, content_hash)]) == expected
    )


def test_sweep_key_follows_suite_name_across_losses():
    runs = [make_run(loss="a"), make_run(loss="b")]
    assert count_sweeps(runs) == 2
    assert count_sweeps(runs, {run.metadata.id: SuiteMethodName("suite", "method") for run in runs}) == 1


def test_aggregated_row_excludes_unscored_seeds():
    runs = [RunRecord(path) for path in write_fake_seed_runs([0, 1])]
    [group] = group_by_seed([*runs, make_run(seed=2, test=None)], {})
    row, scores = AggregatedRow(group, "test", "miou"), [run.metrics.test for run in runs]
    assert (row.seeds, row.image_count) == ([0, 1], 6)
    assert row.score == fmean(score.miou for score in scores)
    assert row.compute_std("oa") == stdev(score.oa for score in scores)
    assert row.compute_mean("iou", "road") == fmean(score.iou["road"] for score in scores)
    assert row.compute_mean("extra", "missing") is None
    assert AggregatedRow(group, "val", "miou").seeds == [0, 1, 2]


def test_aggregated_row_weights_folds_equally_when_one_lacks_seed():
    runs = [
        make_run(split="kfold:3:1", seed=0, test=0.5),
        make_run(split="kfold:3:1", seed=1, test=0.6),
        make_run(split="kfold:3:3", seed=0, test=0.9),
    ]
    [group] = group_by_seed(runs, {})
    row = AggregatedRow(group, "test", "miou")
    scores = [run.metrics.test.miou for run in runs]
    assert (row.seeds, row.folds, row.split_option) == ([0, 1], [1, 3], "kfold:3:1,kfold:3:3")
    assert (row.score, row.compute_std("miou")) == pytest.approx((fmean([fmean(scores[:2]), scores[2]]), stdev(scores)))


@pytest.mark.parametrize("metric", ["mean_precision", "mean_recall", "mean_f1"])
def test_aggregated_row_difference_in_other_metric_equals_difference_of_means(metric):
    runs = [make_run(loss=loss, test=test, seed=seed) for loss, test in (("ce", 0.6), ("ca", 0.8)) for seed in (0, 1)]
    first, second = (AggregatedRow(group, "test", "miou") for group in group_by_seed(runs, {}))
    expected = first.compute_mean(metric) - second.compute_mean(metric)
    assert first.compute_difference(second, metric).mean == pytest.approx(expected)
