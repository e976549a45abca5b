//! `ringway bench`: that it works and what it reports, never how fast it is.

use std::fs;

use ringway_transport::placement::CpuList;
use serde_json::{Map, Value, json};

use crate::harness::{finish, ringway, scratch, skip};

type Object = Map<String, Value>;

const SPREAD: [&str; 4] = ["min_us", "p50_us", "p99_us", "max_us"];

fn stdout_of(arguments: &str) -> String {
    let ended = finish(ringway(arguments).current_dir(scratch()).spawn().unwrap());
    assert_eq!(ended.code, Some(0), "{ended:?}");
    ended.stdout
}

fn results(arguments: &str) -> Vec<Object> {
    stdout_of(&format!("{arguments} --json"))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The keys that `scenarios.c` prints for a workload.
fn reference_keys(workload: &str) -> Vec<&'static str> {
    let (_, format) =
        include_str!("../../benches/scenarios.c").split_once(&format!("printf(\"{workload} ")).unwrap();
    format.split('"').next().unwrap().split(' ').map(|pair| pair.split('=').next().unwrap()).collect()
}

#[test]
fn workloads_report_the_keys_of_the_reference_program() {
    for arguments in [
        "latency --count 20",
        "stream --bytes 100kB --count 2",
        "overlap --bytes 100kB --count 3",
        "idle --count 1",
        "flood --count 1000",
        "allreduce --bytes 100kB --count 3 --ranks 3",
        "broadcast --count 10 --ranks 3",
        "broadcast-overlap --bytes 100kB --count 3 --ranks 3",
    ] {
        let workload = arguments.split(' ').next().unwrap();
        let [mut result] = results(&format!("bench {arguments}")).try_into().unwrap();
        assert_eq!(result.remove("workload"), Some(json!(workload)));
        for key in reference_keys(workload) {
            assert!(
                result.remove(key).and_then(|value| value.as_f64()).is_some_and(|value| value >= 0.0),
                "{key}"
            );
        }
        let of_setup = ["version", "hosts", "lanes", "way", "retransmits", "places"];
        assert!(of_setup.iter().all(|&key| result.remove(key).is_some()));
        if ["allreduce", "broadcast"].contains(&workload) {
            assert!(SPREAD.iter().chain(&["bus_mb_per_s"]).all(|&key| result.remove(key).is_some()));
        }
        assert_eq!(result, Object::new());
    }
}

#[test]
fn collectives_report_their_bus_bandwidth_and_spread() {
    for (workload, bus_bytes) in [
        ("allreduce", 40e3),
        ("broadcast", 30e3),
        ("allgather", 60e3),
        ("alltoall", 60e3),
        ("reduce-scatter", 60e3),
    ] {
        let [result] =
            results(&format!("bench {workload} --bytes 30kB --count 4 --ranks 3")).try_into().unwrap();
        let figure = |key: &str| result[key].as_f64().unwrap();
        assert!((figure("bus_mb_per_s") - bus_bytes / figure("mean_us")).abs() < 0.1, "{result:?}");
        assert!(figure("min_us") > 0.0 && SPREAD.map(figure).is_sorted(), "{result:?}");
    }
}

#[test]
fn a_run_for_a_time_has_a_line_for_each_second() {
    let seconds: Vec<_> =
        results("bench allreduce --seconds 2").iter().map(|line| line["second"].clone()).collect();
    assert_eq!(seconds, [1, 2]);
}

#[test]
fn an_odd_rank_is_left_out_of_the_pairs() {
    let [result] = results("bench stream --pairs --ranks 5 --bytes 1kB --count 3").try_into().unwrap();
    assert_eq!(
        json!([result["pairs"], result["idle_peers"], result["lanes"]]),
        json!([2, 1, ["shared_memory"]])
    );
    assert!(result["slowest_pair_mb_per_s"].as_f64() <= result["fastest_pair_mb_per_s"].as_f64());
}

#[test]
fn bind_works_under_another_launcher() {
    let allowed = CpuList::of_calling_thread().unwrap();
    if allowed.len() < 2 {
        return skip("it needs two CPUs");
    }
    let cores = |outer: &str, inner: &str| {
        let command = format!(
            "run -n 2 --bind {outer} -- {} bench latency --count 9 {inner}",
            env!("CARGO_BIN_EXE_ringway")
        );
        [0, 1].map(|rank| results(&command)[0]["places"][rank]["cores"].as_str().unwrap().to_owned())
    };
    assert_eq!(cores("none", ""), [0, 1].map(|_| allowed.to_string()));
    assert_eq!(cores("none", "--bind core"), cores("core", ""));
    assert_ne!(cores("core", "--bind none"), cores("core", ""));
}

#[test]
fn workloads_of_many_ranks_report_their_tails() {
    for (workload, late) in [("gather", "over_20ms"), ("render", "over_100ms")] {
        let [result] = results(&format!("bench {workload} --count 10 --ranks 4")).try_into().unwrap();
        let figures = ["p50_ms", "p99_ms", "max_ms"].map(|key| result[key].as_f64().unwrap());
        assert!(figures[0] > 0.0 && figures.is_sorted(), "{result:?}");
        assert!(result["ranks"] == 4 && result[late].as_u64().unwrap() <= 10, "{result:?}");
    }
}

#[test]
fn stream_variants_run_and_are_labelled() {
    for buffers in ["fresh", "pool"] {
        let results =
            results(&format!("bench stream --bytes 1,70kB --count 2 --both-ways --buffers {buffers}"));
        assert_eq!(results.len(), 2);
        assert!(results.iter().all(|result| result["buffers"] == buffers && result["both_ways"] == true));
    }
}

#[test]
fn latency_can_poll_in_each_way_and_is_labelled() {
    for call in ["test", "probe", "queue"] {
        let results = results(&format!("bench latency --bytes 8,1MB --count 5 --polling {call}"));
        assert!(results.len() == 2 && results.iter().all(|result| result["polling"] == call), "{results:?}");
    }
}

#[test]
fn depth_runs_with_idle_peers() {
    let results = results("bench depth --depth 10,1000 --count 2 --ranks 5");
    let described: Vec<_> =
        results.iter().map(|result| json!([result["depth"], result["idle_peers"]])).collect();
    assert_eq!(described, [json!([10, 3]), json!([1000, 3])]);
    assert!(results.iter().all(|result| result["unexpected_ns"].as_f64().unwrap() > 0.0));
}

#[test]
fn under_a_launcher_it_starts_no_ranks_of_its_own() {
    let results = results(&format!("run -n 2 -- {} bench latency", env!("CARGO_BIN_EXE_ringway")));
    assert_eq!(results.len(), 1);
}

#[test]
fn a_trace_holds_the_measuring_ranks_and_no_other() {
    let folder = scratch().join("trace");
    let ended = finish(ringway("bench latency --count 20").env("RINGWAY_TRACE", &folder).spawn().unwrap());
    assert_eq!((ended.code, fs::read_dir(folder).unwrap().count()), (Some(0), 2), "{ended:?}");
}

#[test]
fn a_sweep_gives_a_table_and_a_plot() {
    let table = stdout_of("bench latency --bytes 512..2KiB --count 10 --plot sweep.SVG");
    let (table, setup) = table.split_once("\n\n").unwrap();
    assert!(setup.contains("over shared memory") && setup.contains("rank 1 on "), "{setup}");
    let rows: Vec<_> = table.lines().map(|line| line.trim_start().split("  ").next().unwrap()).collect();
    assert_eq!(rows, ["size", "512 B", "1 KiB", "2 KiB"]);
    let plot = fs::read_to_string(scratch().join("sweep.SVG")).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("2 KiB"));
    assert_eq!(plot.matches("<circle").count(), 6, "three sizes in each of two panels");
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    for (arguments, cause) in [
        ("latncy", "latency"),
        ("stream --bytes 0", "between 1 byte"),
        ("stream --count 0", "--count"),
        ("idle --bytes 8", "--bytes does not apply to idle"),
        ("latency --both-ways", "--both-ways does not apply to latency"),
        ("latency --pairs", "--pairs does not apply to latency"),
        ("flood --seconds 2", "--seconds does not apply to flood"),
        ("latency --hosts a;b", "\"a;b\" is not a host's name"),
        ("latency --ranks 1", "at least 2 ranks"),
        ("latency --plot one.svg", "one thing to vary"),
        ("latency --bytes 1,2 --plot x.png", "only as SVG; name the file x.svg"),
        ("latency --bytes 1,2 --plot x.svg.PDF", "only as SVG"),
        ("latency --bytes 1,2 --plot /no/such/folder.svg", "/no/such/folder.svg"),
    ] {
        let ended = finish(ringway(&format!("bench {arguments}")).current_dir(scratch()).spawn().unwrap());
        assert!(
            ended.code != Some(0) && ended.stdout.is_empty() && ended.stderr.contains(cause),
            "{ended:?}"
        );
    }
}
