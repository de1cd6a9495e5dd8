import numpy as np
import pytest

from acktr.cli.main import main
from acktr.errors import InputError
from acktr.runs.curves import find_curves
from acktr.runs.plotting import Line, plot_curves, plot_lines

HEADER = '#{"t_start": 100.0, "env_id": "Game-v0"}\n'
BODY = "r,l,t\n-1.5,10,0.25\n1200.25,20,1.5\n3,30,2.75\n"


def monitor(folder, text, name="monitor.csv"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode())
    return folder


@pytest.mark.parametrize(
    "text",
    [
        HEADER + BODY,
        HEADER + BODY + "4,4",
        HEADER + BODY + "4,40,1",
        HEADER + BODY.rstrip(),
        "\ufeff" + (HEADER + BODY).replace("\n", "\r\n"),
        '"#{""t_start"": 100.0"," ""env_id"": ""Game-v0""}",\n' + BODY + ",,\n",
        HEADER + BODY.replace(",", ";").replace(".", ","),
        HEADER + BODY.replace("1200.25", '"1,200.25"'),
        '# {"t_start": 100.0, "env_id": "Game-v0"} \n'
        "R\tL\tT\tlives\n-1.5\t10\t0.25\tx\n1200.25\t20\t1.5\ty\n3\t30\t2.75\tz\n",
    ],
)
def test_a_monitor_file_however_it_was_saved(text, tmp_path):
    (curve,) = find_curves([monitor(tmp_path / "run", text)])
    assert curve.env == "Game-v0"
    np.testing.assert_array_equal(
        [curve.returns, curve.steps, curve.seconds], [[-1.5, 1200.25, 3], [10, 30, 60], [0.25, 1.5, 2.75]]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("r,l,t\n1,2,3\noops,2,4\n", "line 3, has no number for 'r'"),
        ("r;l;t\n1,200;2;3\n", "line 2"),
        ("a,b\n", "no header"),
    ],
)
def test_an_unreadable_row_is_named(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        find_curves([monitor(tmp_path, text)])


def test_the_files_of_one_foreign_run_are_merged_by_time(tmp_path):
    monitor(tmp_path, HEADER + BODY, "0.0.monitor.csv")
    monitor(tmp_path, HEADER.replace("100", "101") + "r,l,t\n9,5,1\n", "0.1.monitor.csv")
    assert find_curves([tmp_path])[0].returns.tolist() == [-1.5, 1200.25, 9, 3]


def test_seeds_become_a_mean_and_a_band_and_environments_panels(tmp_path):
    for seed, (env, gamma, score) in enumerate([("A", 0.9, 1), ("A", 0.9, 3), ("A", 0.5, 7), ("B", 0.9, 0)]):
        folder = monitor(tmp_path / f"run{seed}", f"r,l,t\n{score},5,1\n{score},5,2\n")
        (folder / "config.toml").write_text(f'env = "{env}"\npreset = "control"\nseed = {seed}\ngamma = {gamma}\n')
    for seed in (0, 1):
        monitor(tmp_path / f"ppo-seed{seed}", HEADER.replace("Game-v0", "B") + BODY)
    first, second = plot_curves(find_curves([tmp_path]), tmp_path / "curves.png").axes
    assert {line.get_label(): set(line.get_ydata()) for line in first.lines} == {
        "ACKTR gamma=0.5": {7},
        "ACKTR gamma=0.9 (2 seeds)": {2},
    }
    assert set(first.collections[0].get_paths()[0].vertices[:, 1]) == {1, 3}
    assert [line.get_label() for line in second.lines] == ["ACKTR", "ppo (2 seeds)"]


@pytest.mark.parametrize(("shorter", "last_point"), [(998, [998, 2]), (500, [1000, 3])])
def test_a_seed_that_ends_a_moment_later_is_not_drawn_alone(shorter, last_point, tmp_path):
    lines = [Line("A", "ours", np.array([0, end]), np.full(2, score)) for end, score in [(shorter, 1), (1000, 3)]]
    (panel,) = plot_lines(lines, tmp_path / "curves.png", "steps", "return").axes
    assert panel.lines[0].get_xydata()[-1].tolist() == last_point


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_formats(name, start, tmp_path):
    assert main(["plot", str(monitor(tmp_path, HEADER + BODY)), "--x", "time", "--out", str(tmp_path / name)]) == 0
    assert (tmp_path / name).read_bytes().startswith(start)
