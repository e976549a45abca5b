//! Every tool says which kind of lane leads to each peer.

use ringway::{Config, Engine};
use serde_json::json;

use super::outside::{pid, row};
use super::{assert_says, json, report, run, traced};
use crate::harness::{self, exchange};

#[test]
fn statistics_top_and_traces_tell_shared_memory_from_tcp() {
    let (job, folder) = traced(4);
    job.run_processes(|rank| {
        let mode = if rank == 3 { "off" } else { "auto" };
        let engine = Engine::start(Config::from_env().unwrap().set("shared_memory", mode).unwrap()).unwrap();
        (0..4).filter(|&peer| peer != rank).for_each(|peer| exchange(&engine.world(), peer, 8));
        if rank == 0 {
            let peers = &json(&format!("stats {} --json", pid(0)))["peers"];
            assert_eq!(
                json!([0, 1, 2].map(|nth| &peers[nth]["lane"])),
                json!(["shared_memory", "shared_memory", "tcp"])
            );
            let text = run(&format!("stats {}", pid(0))).stdout;
            ["shared", "tcp"].into_iter().for_each(|kind| assert_says(&text, kind));

            let table = run("top --interval 0.1").stdout;
            let heading = table.lines().find(|line| line.contains("SHARED")).unwrap();
            let cell = |name: &str| row(&table, 0).chars().nth(heading.find(name).unwrap() + name.len() - 1);
            assert_eq!([cell("SHARED"), cell("TCP")], [Some('2'), Some('1')], "{table}");
        }
        harness::meet("seen", rank, 4);
        engine.close().unwrap();
    });
    assert_eq!(report(&folder)["lanes"][0], json!({ "rank": 0, "shared_memory": [1, 2], "tcp": [3] }));
}
