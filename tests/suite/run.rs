//! `ringway run`, with shell scripts as ranks.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::ptr;

use rustix::process::{Pid, getsid, kill_process, kill_process_group};

use crate::harness::{self, Signal, eventually, finish, ringway, scratch};

/// Each rank leaves a child in another session, notes both process ids and its parent's, and waits.
const LINGER: &str = "setsid sleep 300 & echo $PPID $$ $! > new; mv new ready; wait";

/// Each rank runs `script` in a folder of its own, named by its number.
fn run(options: &str, script: &str) -> Command {
    let mut command = ringway(&format!("run {options} -- sh -c"));
    command.arg(format!("mkdir -p $RINGWAY_RANK; cd $RINGWAY_RANK; {script}")).current_dir(scratch());
    command
}

/// Starts two ranks, and waits until both have written `ready`. Gives the process ids written there,
/// of which the first is the supervisor's.
fn start(command: &mut Command) -> (Child, Vec<Pid>) {
    let launcher = command.spawn().unwrap();
    let read = |rank: &str| fs::read_to_string(scratch().join(rank).join("ready"));
    eventually("the ranks are ready", || read("0").is_ok() && read("1").is_ok());
    let ids = read("0").unwrap() + &read("1").unwrap();
    let ids: Vec<_> = ids.split_whitespace().map(|id| Pid::from_raw(id.parse().unwrap()).unwrap()).collect();
    let supervisor = ids[0];
    eventually("start-up is over", || !is_alive(&supervisor) || getsid(Some(supervisor)) == Ok(supervisor));
    (launcher, ids)
}

/// The letter that `ps` would show.
fn state(pid: &Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn is_alive(pid: &Pid) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_learn_who_they_are_and_only_the_first_reads_input() {
    fs::write(scratch().join("input"), "hello").unwrap();
    let script = "echo $RINGWAY_RANK/$RINGWAY_SIZE $RINGWAY_LOCAL_RANK/$RINGWAY_LOCAL_SIZE $(cat)";
    let input = File::open(scratch().join("input")).unwrap();
    let ended = finish(run("-n 3", script).stdin(input).spawn().unwrap());
    assert_eq!(sorted_lines(&ended.stdout), ["0/3 0/3 hello", "1/3 1/3", "2/3 2/3"]);
    assert_eq!((ended.code, ended.stderr.as_str()), (Some(0), ""));
}

#[test]
fn ranks_share_a_secret_that_is_new_for_each_job() {
    let secret = || {
        let ended = finish(run("-n 2", "echo $RINGWAY_SECRET $RINGWAY_ROOT").spawn().unwrap());
        let lines = sorted_lines(&ended.stdout);
        assert_eq!(lines[0], lines[1]);
        lines[0].split_once(" 127.0.0.1:").unwrap().0.to_owned()
    };
    let (first, second) = (secret(), secret());
    assert!(first.len() == 64 && first != second);
}

#[test]
fn a_failed_rank_is_named_and_ends_the_job_with_its_status() {
    for (failure, code, words) in
        [("exit 7", 7, "exit status: 7"), ("kill -9 $$", 137, "signal: 9 (SIGKILL)")]
    {
        let script = format!("if [ $RINGWAY_RANK = 1 ]; then {failure}; fi; sleep 300");
        let ended = finish(run("-n 3", &script).spawn().unwrap());
        assert_eq!((ended.code, ended.stderr), (Some(code), format!("ringway: rank 1 failed ({words})\n")));
    }
}

#[test]
fn keep_going_lets_the_others_finish() {
    let script = "if [ $RINGWAY_RANK = 1 ]; then exit 7; fi
        until grep -q failed ../errors; do sleep 0.01; done; sleep 0.1; echo finished";
    let errors = File::create(scratch().join("errors")).unwrap();
    let ended = finish(run("-n 2 --keep-going", script).stderr(errors).spawn().unwrap());
    assert_eq!((ended.code, ended.stdout.as_str()), (Some(7), "finished\n"));
}

#[test]
fn a_missing_program_is_named_once() {
    let ended = finish(ringway("run -n 4 -- /no/such/program").spawn().unwrap());
    assert_eq!((ended.code, ended.stderr.matches("/no/such/program").count()), (Some(127), 1));
}

#[test]
fn impossible_rank_counts_are_refused() {
    for ranks in ["0", "1000000", "two"] {
        let ended = finish(run(&format!("-n {ranks}"), "echo started").spawn().unwrap());
        assert_eq!((ended.code, ended.stdout.as_str()), (Some(2), ""));
    }
}

#[test]
fn a_signal_reaches_the_ranks_and_nothing_is_left() {
    let (launcher, job) = start(&mut run("-n 2", &format!("trap 'echo caught; exit 3' TERM; {LINGER}")));
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    let ended = finish(launcher);
    assert_eq!((ended.code, ended.stdout.as_str()), (Some(3), "caught\ncaught\n"));
    assert!(!job.iter().any(is_alive));
}

#[test]
fn ranks_that_ignore_a_signal_are_killed() {
    let (launcher, job) = start(&mut run("-n 2 --grace 1", &format!("trap '' TERM; {LINGER}")));
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    assert_eq!(finish(launcher).code, Some(137));
    assert!(!job.iter().any(is_alive));
}

#[test]
fn a_successful_job_leaves_nothing_either() {
    let (launcher, job) = start(&mut run("-n 2", LINGER.trim_end_matches("wait")));
    assert_eq!(finish(launcher).code, Some(0));
    assert!(!job.iter().any(is_alive));
}

#[test]
fn nothing_is_left_when_the_launcher_or_its_group_or_the_supervisor_is_killed() {
    for victim in ["launcher", "group", "supervisor"] {
        let (launcher, job) = start(run("-n 2", LINGER).process_group(0));
        match victim {
            "launcher" => kill_process(Pid::from_child(&launcher), Signal::KILL).unwrap(),
            "group" => kill_process_group(Pid::from_child(&launcher), Signal::KILL).unwrap(),
            _ => kill_process(job[0], Signal::KILL).unwrap(),
        }
        assert_ne!(finish(launcher).code, Some(0));
        eventually(&format!("the job ends after its {victim}"), || !job.iter().any(is_alive));
        ["0", "1"].iter().for_each(|rank| fs::remove_dir_all(scratch().join(rank)).unwrap());
    }
}

#[test]
fn ctrl_c_on_a_terminal_reaches_each_rank_once() {
    let (mut keyboard, terminal) = terminal();
    let script = "trap 'echo caught; caught=yes' INT; echo $PPID > new; mv new ready
        until [ $caught ]; do sleep 0.01; done; sleep 0.3; exit 130";
    let mut command = run("-n 2 --grace 100", script);
    let take_terminal = || {
        rustix::process::setsid()?;
        // SAFETY: the call takes no pointer, and the default action is no handler. A test runner that was
        // started in the background passes SIGINT on as ignored.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(rustix::process::ioctl_tiocsctty(std::io::stdin())?)
    };
    let _ = std::io::stdin();
    // SAFETY: `take_terminal` only makes system calls, since the handle to standard input exists already.
    unsafe { command.stdin(Stdio::from(terminal)).pre_exec(take_terminal) };
    let (launcher, _) = start(&mut command);
    keyboard.write_all(b"\x03").unwrap();
    let ended = finish(launcher);
    assert_eq!((ended.code, ended.stdout.as_str()), (Some(130), "caught\ncaught\n"));
}

fn terminal() -> (File, OwnedFd) {
    let (mut master, mut slave) = (0, 0);
    // SAFETY: the two descriptors are written to valid places, and are then ours alone.
    unsafe {
        assert_eq!(libc::openpty(&mut master, &mut slave, ptr::null_mut(), ptr::null(), ptr::null()), 0);
        (File::from_raw_fd(master), OwnedFd::from_raw_fd(slave))
    }
}

#[test]
fn ranks_get_separate_cpus_when_they_fit() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    if allowed < 2 {
        return harness::skip("it needs two CPUs");
    }
    let distinct_masks = |options: &str| {
        let ended = finish(run(options, "grep Cpus_allowed: /proc/self/status").spawn().unwrap());
        let mut masks = sorted_lines(&ended.stdout);
        masks.dedup();
        masks.len()
    };
    assert_eq!(distinct_masks("-n 2"), 2);
    assert_eq!(distinct_masks("-n 2 --bind none"), 1);
    assert_eq!(distinct_masks(&format!("-n {}", allowed + 1)), 1);
}

#[test]
fn a_size_that_the_user_has_set_must_agree_with_the_number_of_ranks() {
    let with_size = |size| finish(run("-n 2", "echo started").env("RINGWAY_SIZE", size).spawn().unwrap());
    let ended = with_size("4");
    assert!(
        ended.code == Some(1) && ended.stdout.is_empty() && ended.stderr.contains("RINGWAY_SIZE"),
        "{ended:?}"
    );
    assert_eq!(with_size("2").code, Some(0));
    let nested = format!("{} run -n 2 -- echo started", env!("CARGO_BIN_EXE_ringway"));
    assert_eq!(finish(run("-n 1", &nested).spawn().unwrap()).stdout, "started\nstarted\n");
}

/// Counts its TERMs for a while after the first. Rank 2 dies of it at once, which must not bring the others more.
const COUNT_TERMS: &str = "[ $RINGWAY_RANK = 2 ] || trap 'echo caught; caught=yes' TERM
    echo $KEEPER > new; mv new ready
    until [ $caught ]; do sleep 0.01 & wait; done; for _ in 1 2 3 4 5; do sleep 0.1 & wait; done";

#[test]
fn a_signal_for_the_whole_group_reaches_each_process_once() {
    fs::write(scratch().join("count"), COUNT_TERMS).unwrap();
    // The program is the rank, or is left behind by a wrapper, or has left the group.
    for script in ["exec sh ../count", "sh ../count; true", "exec setsid sh ../count"] {
        let (launcher, _) =
            start(run("-n 3 --grace 50", &format!("export KEEPER=$PPID; {script}")).process_group(0));
        kill_process_group(Pid::from_child(&launcher), Signal::TERM).unwrap();
        assert_eq!(finish(launcher).stdout, "caught\ncaught\n", "{script}");
        ["0", "1"].iter().for_each(|rank| fs::remove_dir_all(scratch().join(rank)).unwrap());
    }
}

#[test]
fn suspending_the_launcher_stops_the_whole_job_until_it_is_resumed() {
    let (launcher, job) = start(&mut run("-n 2", LINGER));
    let (pid, supervisor) = (Pid::from_child(&launcher), job[0]);
    let everyone = || job.iter().filter(|&&process| process != supervisor).chain([&pid]);
    kill_process(pid, Signal::TSTP).unwrap();
    eventually("all have stopped", || everyone().all(|process| state(process) == Some('T')));
    kill_process(pid, Signal::CONT).unwrap();
    eventually("all run again", || everyone().all(|process| state(process) == Some('S')));
    kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(finish(launcher).code, Some(143));
}

#[test]
fn labelled_lines_stay_whole_and_none_is_lost() {
    let script =
        "for n in $(seq 300); do printf $RINGWAY_RANK; printf o; echo ut; printf e >&2; echo rr >&2; done
        head -c 300000 /dev/zero | tr '\\0' x";
    let ended = finish(run("-n 3 --label", script).spawn().unwrap());
    for rank in 0..3 {
        let label = format!("[{rank}] ");
        let lines_of = |text: &str| -> Vec<_> {
            text.split_inclusive('\n')
                .filter_map(|line| line.strip_prefix(&label))
                .map(str::to_owned)
                .collect()
        };
        let expected = [vec![format!("{rank}out\n"); 300], vec!["x".repeat(300_000) + "\n"]].concat();
        assert!(lines_of(&ended.stdout) == expected, "the output of rank {rank} differs");
        assert_eq!(lines_of(&ended.stderr), ["err\n"; 300]);
    }
    assert_eq!((ended.code, ended.stdout.lines().count()), (Some(0), 903));
}

#[test]
fn a_labelled_line_that_never_ends_is_broken_rather_than_held() {
    let ended = finish(run("-n 1 --label", "head -c 9000000 /dev/zero").spawn().unwrap());
    let lengths: Vec<_> = ended.stdout.lines().map(|line| line.len() - "[0] ".len()).collect();
    assert!(lengths.iter().all(|&len| len <= 4 << 20), "{lengths:?}");
    assert_eq!(lengths.iter().sum::<usize>(), 9_000_000);
}

#[test]
fn labelled_output_that_cannot_be_written_ends_the_writers_or_fails_the_job() {
    let mut launcher = run("-n 2 --label", "exec yes").spawn().unwrap();
    drop(launcher.stdout.take());
    assert_eq!(finish(launcher).code, Some(128 + libc::SIGPIPE));

    let full = File::options().write(true).open("/dev/full").unwrap();
    let ended = finish(run("-n 1 --label", "echo lost").stdout(full).spawn().unwrap());
    assert!(ended.code == Some(1) && ended.stderr.contains("No space left"), "{ended:?}");
}

#[test]
fn a_reader_that_stalls_does_not_keep_a_labelled_job_from_being_ended() {
    let script =
        "head -c 9000000 /dev/zero | tr '\\0' '\\n' & sleep 0.2; echo $PPID > new; mv new ready; wait";
    let (mut launcher, _) = start(&mut run("-n 2 --label --grace 1", script));
    let _unread = launcher.stdout.take();
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    assert_eq!(finish(launcher).code, Some(143));
}
