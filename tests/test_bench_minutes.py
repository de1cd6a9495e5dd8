from scripts import bench_minutes


def test_learners_are_scored_at_the_second_at_which_the_shortest_run_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(bench_minutes, "RECORD", tmp_path / "minutes.csv")
    task = bench_minutes.TASKS[0]
    for learner, seconds_a_round in {"replay": 15, "adam-replay": 10, "sbx": 20}.items():
        for seed in 0, 1:
            rows = [f"{300 * (i // 8) + 100 * seed},500,{seconds_a_round * (1 + i // 8)}\n" for i in range(16)]
            (monitor := bench_minutes.monitor_file(tmp_path, learner, task, seed)).parent.mkdir(parents=True)
            monitor.write_text("r,l,t\n" + "".join(rows))
    bench_minutes.record(tmp_path)
    cells = bench_minutes.table().splitlines()[2].strip("| ").split(" | ")
    assert cells == [task, "20", "0: 100; 1: 200. **150**", "0: 300; 1: 400. **350**", "0: 0.0; 1: 100. **50.0**"]
