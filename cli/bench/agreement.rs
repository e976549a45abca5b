//! Makes sure that all ranks were asked for the same measurement. They would otherwise wait for each other for ever.

use anyhow::{Result, bail};
use clap::ValueEnum;
use ringway::Comm;

use super::Args;
use super::sweep::Sweep;
use super::workloads::Buffers;

/// Every rank gets the same error.
pub(super) fn check(world: &Comm, args: &Args) -> Result<()> {
    let own = describe(args);
    let mut lengths = vec![0; world.size()];
    world.allgather(&[own.len()], &mut lengths)?;
    let mut all = vec![0; lengths.iter().sum()];
    world.allgatherv(own.as_bytes(), &mut all, &lengths)?;
    let mut rest = &all[..];
    let mut texts =
        lengths.iter().map(|&length| String::from_utf8_lossy(rest.split_off(..length).unwrap_or_default()));
    let first = texts.next().unwrap_or_default();
    if let Some((other, rank)) = texts.zip(1..).find(|(text, _)| *text != first) {
        bail!("the ranks' arguments differ: rank 0 runs `{first}`, but rank {rank} runs `{other}`");
    }
    Ok(())
}

/// The arguments that shape the work, written in one way. Those for output and binding may differ.
fn describe(args: &Args) -> String {
    fn name(value: impl ValueEnum) -> Option<String> {
        Some(value.to_possible_value()?.get_name().to_owned())
    }
    let list = |sweep: &Sweep| sweep.values().iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let options = [
        ("bytes", args.bytes.as_ref().map(list)),
        ("count", args.count.map(|count| count.to_string())),
        ("seconds", args.seconds.map(|seconds| seconds.to_string())),
        ("ranks", args.ranks.map(|ranks| ranks.to_string())),
        ("depth", args.depth.as_ref().map(list)),
        ("buffers", name(args.buffers).filter(|_| args.buffers != Buffers::Reused)),
        ("polling", args.polling.and_then(name)),
        ("both-ways", args.both_ways.then(String::new)),
        ("pairs", args.pairs.then(String::new)),
    ];
    let options = options
        .into_iter()
        .filter_map(|(option, value)| Some(format!("--{option} {}", value?).trim().to_owned()));
    let words = ["bench"].into_iter().chain(args.workload.map(|workload| workload.name)).map(str::to_owned);
    words.chain(options).collect::<Vec<_>>().join(" ")
}
