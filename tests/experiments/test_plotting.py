import numpy as np
import pytest

from acktr.cli.main import main
from acktr.experiments.curves import read_curves
from acktr.experiments.finding import find_runs
from acktr.experiments.plotting import Line, plot_curves, plot_lines
from common.fake_runs import FOREIGN_HEADER as HEADER
from common.fake_runs import write_monitor, write_run

BODY = "r,l,t\n-1.5,10,0.25\n1200.25,20,1.5\n3,30,2.75\n"


def curves(folder, *options):
    return read_curves(find_runs([folder]), *options)


def legend(panel):
    return [text.get_text() for text in panel.get_legend().get_texts()]


def test_a_last_time_that_lacks_digits_is_left_out(tmp_path):
    (curve,) = curves(write_monitor(tmp_path, HEADER + BODY + "4,40,1"))
    assert (curve.run.env, curve.values.tolist(), curve.steps.tolist()) == ("Game-v0", [-1.5, 1200.25, 3], [10, 30, 60])


def test_the_files_of_one_foreign_run_are_merged_by_time(tmp_path):
    write_monitor(tmp_path, HEADER + BODY, "0.0.monitor.csv")
    write_monitor(tmp_path, HEADER.replace("100", "101") + "r,l,t\n9,5,1\n", "0.1.monitor.csv")
    assert curves(tmp_path)[0].values.tolist() == [-1.5, 1200.25, 9, 3]


def test_a_copy_of_our_monitor_file_is_not_merged_and_linked_runs_are_found(tmp_path):
    write_monitor(write_run(tmp_path / "run", [1, 2]), BODY, "copy of monitor.csv")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a").symlink_to(tmp_path / "run")
    (tmp_path / "links" / "loop").symlink_to(tmp_path / "links")
    assert [curve.values.tolist() for curve in curves(tmp_path / "links")] == [[1, 2]]


@pytest.mark.parametrize(
    "expected",
    [
        {"a2c/Game-v0_1": "a2c", "ppo/Game-v0_1": "ppo", "ppo/Game-v0_42": "ppo"},
        {"ppo/Game-v0_1": "ppo"},
        {"old/ppo/seed0/logs": "old/ppo/logs", "new/ppo/seed0/logs": "new/ppo/logs"},
        {"ppo/0": "ppo", "ppo/42": "ppo", "a2c/0": "a2c"},
        {"PPO_1": "PPO", "PPO_3": "PPO", "sac-seed42": "sac", "td3_100": "td3", "td3_101": "td3"},
        {"batch_32": "batch_32", "batch_64": "batch_64", "lr_1e-3": "lr_1e-3", "lr_1e-4": "lr_1e-4"},
    ],
)
def test_foreign_runs_are_seeds_only_if_their_folders_say_so(expected, tmp_path):
    for folder in expected:
        write_monitor(tmp_path / folder, HEADER + BODY, "0.monitor.csv")
    assert {str(run.folder.relative_to(tmp_path)): run.label for run in find_runs([tmp_path])} == expected


@pytest.mark.filterwarnings("ignore:Stable-Baselines3 logs")
@pytest.mark.parametrize(
    ("first_line", "frame_skip", "steps"),
    [
        ('#{"t_start": 1.0, "env_id": "PongNoFrameskip-v4"}', None, 15),
        ('#{"t_start": 1.0, "env_id": "PongNoFrameskip-v4"}', 1, 60),
        ('# {"t_start": 1.0, "env_id": "PongNoFrameskip-v4"} ', None, 60),
        ('#{"t_start": 1.0, "env_id": "PongNoFrameskip-v4", "toolkit": "acktr"}', None, 60),
        ('#{"t_start": 1.0, "env_id": "ALE/Pong-v5"}', None, 60),
    ],
)
def test_lengths_in_frames_are_put_on_our_axis(first_line, frame_skip, steps, tmp_path):
    write_monitor(tmp_path, f"{first_line}\n{BODY}", "0.monitor.csv")
    assert curves(tmp_path, "return", frame_skip)[0].steps[-1] == steps


def test_an_episode_stands_at_the_step_at_which_it_ended(tmp_path):
    assert curves(write_run(tmp_path, [1, 2, 3]))[0].steps.tolist() == [10, 20, 30]  # their lengths sum to 15


def test_seeds_become_a_mean_and_a_band_and_environments_panels(tmp_path):
    for seed, (env, gamma, score) in enumerate([("A", 0.9, 1), ("A", 0.9, 3), ("A", 0.5, 7), ("B", 0.9, 0)]):
        folder = write_monitor(tmp_path / f"run{seed}", f"r,l,t\n{score},5,1\n{score},5,2\n")
        (folder / "config.toml").write_text(f'env = "{env}"\npreset = "control"\nseed = {seed}\ngamma = {gamma}\n')
    for seed in (0, 1):
        write_monitor(tmp_path / f"ppo-seed{seed}", HEADER.replace("Game-v0", "B") + BODY)
    first, second = plot_curves(curves(tmp_path), tmp_path / "curves.png").axes
    assert {line.get_label(): set(line.get_ydata()) for line in first.lines} == {
        "ACKTR gamma=0.5": {7},
        "ACKTR gamma=0.9 (2 seeds)": {2},
    }
    assert legend(second) == ["ACKTR", "ppo (2 seeds)"]


@pytest.mark.parametrize(("band", "half"), [("range", 1), ("std", 2**0.5), ("ci", 12.706), ("none", None)])
def test_bands(band, half, tmp_path):
    lines = [Line("A", "ours", np.array([0, 9]), np.full(2, score)) for score in (1, 3)]
    (panel,) = plot_lines(lines, tmp_path / "curves.svg", "steps", "return", band=band).axes
    edges = [sorted(set(drawn.get_paths()[0].vertices[:, 1])) for drawn in panel.collections]
    assert edges == ([pytest.approx([2 - half, 2 + half], abs=1e-3)] if half else [])


@pytest.mark.parametrize(("ends", "alone"), [((998, 1000), []), ((500, 1000), [[500, 1], [1000, 1]])])
def test_the_mean_does_not_fall_where_a_seed_ends(ends, alone, tmp_path):
    lines = [Line("A", "ours", np.array([0, end]), np.full(2, score)) for end, score in zip(ends, (3, 1), strict=True)]
    mean, *others = plot_lines(lines, tmp_path / "curves.svg", "steps", "return").axes[0].lines
    assert mean.get_xydata().tolist() == [[0, 2], [ends[0], 2]]
    assert [point for line in others for point in line.get_xydata().tolist()] == alone


def test_names_stay_text(tmp_path):
    for name in ("a$_{$", "_first"):
        write_monitor(tmp_path / name, HEADER.replace("Game", "$x^$") + BODY)
    (panel,) = plot_curves(curves(tmp_path), tmp_path / "curves.svg").axes
    assert (panel.get_title(), legend(panel)) == ("$x^$-v0", ["_first", "a$_{$"])


@pytest.mark.parametrize(
    ("column", "values", "seconds"),
    [("Entropy", [1, 0.5], [1, 2]), ("length", [5, 5], [1, 2]), ("eval", [7], [2]), ("is_success", [0.5], [2])],
)
def test_any_logged_column_can_be_drawn(column, values, seconds, tmp_path):
    (write_run(tmp_path, [1, 2]) / "evaluations.csv").write_text("steps,mean_return,std_return,is_success\n20,7,1,.5\n")
    (curve,) = curves(tmp_path, column)
    assert (curve.values.tolist(), curve.seconds.tolist()) == (values, seconds)


def test_the_zoos_evaluations_can_be_drawn(tmp_path):
    np.savez(write_monitor(tmp_path, HEADER + BODY) / "evaluations.npz", timesteps=[30, 60], results=[[1, 3], [4, 6]])
    (curve,) = curves(tmp_path, "eval")
    assert (curve.values.tolist(), curve.steps.tolist()) == ([2, 5], [30, 60])


def test_smoothing_is_a_mean_over_the_last_values(tmp_path):
    (curve,) = curves(write_run(tmp_path, [1, 3, 8, 2]))
    assert [curve.smoothed(window).tolist() for window in (2, 10**30)] == [[1, 2, 5.5, 5], [1, 2, 4, 3.5]]


def test_a_missing_column_is_named(tmp_path, capsys):
    write_run(tmp_path / "ours", [1, 2])
    command = ["plot", str(write_monitor(tmp_path / "theirs", HEADER + BODY).parent), "--out", str(tmp_path / "a.svg")]
    assert (main([*command, "--y", "entrpy"]), main([*command, "--y", "entropy"])) == (2, 0)
    error, warning = capsys.readouterr().err.splitlines()
    assert "Did you mean 'entropy'" in error
    assert warning == f"acktr: warning: Left out, since there is no value of entropy yet: {tmp_path / 'theirs'}"


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_formats(name, start, tmp_path):
    assert (
        main(["plot", str(write_monitor(tmp_path, HEADER + BODY)), "--x", "time", "--out", str(tmp_path / name)]) == 0
    )
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("appended", "values", "seconds"),
    [
        ("8,5,0.5\n9,5,2\n", [8, 9], [3.25, 4.75]),
        ("8,5,0.5\n", [8], [3.25]),
        (HEADER + "r,l,t\n8,5,0.5\n", [8], [3.25]),
        ("8,5,2.5\n9,5,3\n", [8, 9], [2.75, 3]),
    ],
)
def test_a_monitor_file_that_another_process_appended_to_keeps_its_order(appended, values, seconds, tmp_path):
    (curve,) = curves(write_monitor(tmp_path, HEADER + BODY + appended))
    assert (curve.values.tolist(), curve.seconds[3:].tolist()) == ([-1.5, 1200.25, 3, *values], seconds)


@pytest.mark.parametrize(
    "runs",
    [
        {"mujoco": {"preset": "mujoco"}, "replay": {"preset": "replay"}, "adam-replay": {"preset": "adam-replay"}},
        {"replay": {"preset": "replay"}},
        {"ACKTR": {}, "A2C": {"optimizer": "rmsprop"}, "A2C optimizer=adam": {"optimizer": "adam"}},
    ],
)
def test_a_label_names_the_preset_and_only_kfac_is_acktr(runs, tmp_path):
    for label, settings in runs.items():
        write_run(tmp_path / label, [1], **settings)
    assert {run.folder.name: run.label for run in find_runs([tmp_path])} == {label: label for label in runs}
