//! `ringway doctor`, on healthy and on broken set-ups.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Job, Resource, finish, in_namespace, ringway, scratch, skip};

/// The JSON report under these variables, once its verdict is seen to agree with the exit code.
pub fn doctor(variables: &[(&str, &str)]) -> Value {
    report(ringway("doctor --json").envs(variables.iter().copied()))
}

fn report(command: &mut Command) -> Value {
    let ended = finish(command.spawn().unwrap());
    let report: Value = serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}"));
    assert_eq!(ended.code, Some(if report["can_start"] == true { 0 } else { 1 }), "{ended:?}");
    report
}

/// Asserts that one problem has this severity, and these words in its description and its remedy.
#[track_caller]
pub fn assert_problem(report: &Value, severity: &str, what: &str, remedy: &str) {
    let says = |text: &Value, words| text.as_str().unwrap().contains(words);
    let fits = |p: &Value| p["severity"] == severity && says(&p["what"], what) && says(&p["remedy"], remedy);
    assert!(report["problems"].as_array().unwrap().iter().any(fits), "{:#}", report["problems"]);
}

fn config_file(text: &str) -> String {
    let path = scratch().join("ringway.toml");
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn the_readable_report_has_every_section_and_a_verdict() {
    let ended = finish(ringway("doctor").spawn().unwrap());
    assert_eq!((ended.code, ended.stderr.as_str()), (Some(0), ""));
    let headings: Vec<_> =
        ended.stdout.lines().filter(|line| !line.is_empty() && !line.contains(' ')).collect();
    assert_eq!(
        headings,
        ["kernel", "backend", "zero_copy", "lanes", "launcher", "network", "placement", "limits", "settings"]
    );
    assert!(
        ended.stdout.ends_with("No problems found.\n") || ended.stdout.ends_with("despite the warnings.\n")
    );
}

#[test]
fn every_setting_comes_with_its_source() {
    let file = config_file("spin = '1us'\nbulk_lanes = 2\n");
    let settings = &doctor(&[("RINGWAY_CONFIG", &file), ("RINGWAY_SPIN", "2us")])["settings"];
    assert_eq!(settings["spin"], json!({ "value": "2us", "source": "variable", "origin": "RINGWAY_SPIN" }));
    let origin = format!("{file}, line 2");
    assert_eq!(settings["bulk_lanes"], json!({ "value": "2", "source": "file", "origin": origin }));
    assert_eq!(settings["nagle"]["source"], "default");
    assert_eq!(settings.as_object().unwrap().len(), ringway::Config::default().settings().len());
}

#[test]
fn a_broken_configuration_has_all_its_errors_listed_and_the_rest_examined() {
    let file = config_file("eager_limt = 1\nspin = 50\nnagle = true\n");
    let report = doctor(&[
        ("RINGWAY_CONFIG", &file),
        ("RINGWAY_CORE", "0"),
        ("RINGWAY_CONGESTION", "nonesuch"),
        ("RINGWAY_INTERFACE", "nonesuch0"),
        ("RINGWAY_COLOUR", "blue"),
    ]);
    assert_problem(&report, "error", "line 1", "eager_limit");
    assert_problem(&report, "error", "spin = \"50\"", "unit");
    assert_problem(&report, "error", "RINGWAY_CORE", "RINGWAY_CORES");
    assert_problem(&report, "error", "RINGWAY_CONGESTION", "reno");
    assert_problem(&report, "error", "nonesuch0", "interface");
    assert_problem(&report, "warning", "RINGWAY_COLOUR", "settings");
    assert_eq!(report["network"]["nagle"], true);
}

#[test]
fn the_secret_is_never_printed_and_an_exposed_one_is_pointed_out() {
    for text in ["secret = open-sesame", "secrt = 'open-sesame'", "secret = 'open-sesame'"] {
        for form in ["doctor", "doctor --json"] {
            let ended = finish(ringway(form).env("RINGWAY_CONFIG", config_file(text)).spawn().unwrap());
            assert!(ended.stdout.contains("secret") && !format!("{ended:?}").contains("sesame"), "{ended:?}");
        }
    }
    let report = doctor(&[("RINGWAY_CONFIG", &config_file("secret = 'open-sesame'"))]);
    assert_problem(&report, "warning", "every user may read", "chmod 600");
}

#[test]
fn escape_codes_in_names_and_values_do_not_reach_the_terminal() {
    let variables = [("RINGWAY_JOB", "\x1b[2J"), ("RINGWAY_\x1b[2J", "1"), ("RINGWAY_CONFIG", "\x1b[2J")];
    let ended = finish(ringway("doctor").envs(variables).spawn().unwrap());
    assert_eq!((ended.stdout.matches("[2J").count(), ended.stdout.contains('\x1b')), (3, false), "{ended:?}");
}

#[test]
fn each_rank_of_a_job_reports_its_own_place() {
    let ended = finish(
        ringway("run -n 2 --").args([env!("CARGO_BIN_EXE_ringway"), "doctor", "--json"]).spawn().unwrap(),
    );
    let reports = ended.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let mut places: Vec<_> = reports.map(|report| report["placement"]["planned_for"].to_string()).collect();
    places.sort();
    assert_eq!(places, [r#""local rank 0 of 2""#, r#""local rank 1 of 2""#]);
}

#[test]
fn a_launcher_is_named_and_so_is_its_broken_variable() {
    let hydra = |rank| doctor(&[("PMI_RANK", rank), ("PMI_SIZE", "4"), ("PMI_FD", "9")]);
    let launcher = &hydra("3")["launcher"];
    assert_eq!(
        (&launcher["name"], &launcher["rank"], &launcher["size"]),
        (&json!("Hydra"), &json!(3), &json!(4))
    );
    assert_problem(&hydra("4"), "error", "PMI_RANK", "variable");
}

#[test]
fn whatever_would_stop_start_up_on_this_rank_alone_is_an_error() {
    let home = scratch().display().to_string();
    fs::create_dir(scratch().join(".ringway")).unwrap();
    fs::write(scratch().join(".ringway/key"), "").unwrap();
    // The loader stops at a file that is no library.
    fs::write(scratch().join("libpmix.so.2"), "").unwrap();
    let by_hand = "RINGWAY_RANK=0 RINGWAY_SIZE=2 RINGWAY_ROOT=127.0.0.1";
    in_namespace("", || {
        let _service = TcpListener::bind("127.0.0.1:7400").unwrap();
        let under =
            |variables: &str| doctor(&Vec::from_iter(variables.split(' ').filter_map(|v| v.split_once('='))));
        for (variables, what) in [
            (format!("{by_hand}:7400 RINGWAY_SECRET=s"), "the port is in use"),
            (format!("{by_hand}:7401 RINGWAY_SECRET=s RINGWAY_PORTS=7400-7400"), "no free port"),
            (format!("{by_hand}:7401 HOME={home}"), "key file"),
            ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=99".to_owned(), "PMI_FD"),
            (
                format!("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=0 LD_LIBRARY_PATH={home}"),
                "libpmix",
            ),
        ] {
            assert_problem(&under(&variables), "error", what, "");
        }
        let healthy = under(&format!("{by_hand}:7401 RINGWAY_SECRET=s"));
        assert_eq!(healthy["can_start"], true);
        assert_eq!(healthy["launcher"]["not_tried"], "reaching the other ranks");
    });
}

#[test]
fn too_few_descriptors_for_the_job_are_pointed_out() {
    Job::new(1).set("backend", "epoll").limit(Resource::Nofile, 128).run_processes(|_| {
        let report = doctor(&[("PMI_RANK", "0"), ("PMI_SIZE", "101"), ("PMI_FD", "9")]);
        assert_eq!(report["limits"]["descriptors"], 128);
        assert_problem(&report, "warning", "128 descriptors", "ulimit -n");
    });
}

#[test]
fn a_socket_buffer_that_the_kernel_caps_is_pointed_out() {
    let report = doctor(&[("RINGWAY_SEND_BUFFER", "1GiB"), ("RINGWAY_RECEIVE_BUFFER", "64KiB")]);
    assert_problem(&report, "warning", "send_buffer asks for 1GiB", "net.core.wmem_max");
    assert_eq!(report["network"]["receive_buffer"], 65_536);
}

#[test]
fn interfaces_are_listed_once_there_are_any() {
    in_namespace("", || {
        assert_problem(&doctor(&[]), "warning", "cannot span hosts", "address");
        for words in
            ["link add near type veth peer name far", "addr add 10.7.0.1/24 dev near", "link set near up"]
        {
            assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success());
        }
        assert_eq!(doctor(&[])["network"]["interfaces"], json!(["near 10.7.0.1/24"]));
    });
}

/// Makes one system call fail in this thread and its children, as a container's profile does.
pub fn deny(call: libc::c_long) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which is valid during the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

#[test]
fn a_denied_ring_is_a_warning_with_its_reason_and_an_error_if_it_was_asked_for() {
    Job::new(1).set("backend", "epoll").run_processes(|_| {
        deny(libc::SYS_io_uring_setup);
        let report = doctor(&[]);
        assert_eq!((&report["backend"]["name"], &report["can_start"]), (&json!("epoll"), &json!(true)));
        assert_eq!(report["zero_copy"]["other_hosts"], "lent pages");
        assert_problem(&report, "warning", "Operation not permitted", "io_uring");
        assert_problem(&doctor(&[("RINGWAY_BACKEND", "uring")]), "error", "RINGWAY_BACKEND", "auto");

        deny(libc::SYS_vmsplice);
        let report = doctor(&[]);
        assert_eq!(report["zero_copy"]["same_host"], "copying");
        assert_problem(&report, "warning", "cannot be lent", "vmsplice");
    });
}

#[test]
fn the_way_of_sending_follows_the_setting() {
    let ways = |variables| doctor(variables)["zero_copy"].clone();
    let both = |way| json!({ "same_host": way, "other_hosts": way });
    assert_eq!(ways(&[("RINGWAY_ZERO_COPY", "never")]), both("copying"));
    assert_eq!(ways(&[("RINGWAY_BACKEND", "epoll")]), both("lent pages"));
    if doctor(&[])["kernel"]["zero_copy_send"] == false {
        return skip("it needs the ring's zero-copy send");
    }
    assert_eq!(ways(&[("RINGWAY_ZERO_COPY", "always")]), both("zero-copy send"));
    assert_eq!(ways(&[]), json!({ "same_host": "lent pages", "other_hosts": "zero-copy send" }));
}

#[test]
fn a_small_memlock_is_pointed_out_to_an_unprivileged_user() {
    Job::new(1).set("backend", "uring").unprivileged().limit(Resource::Memlock, 64 << 10).run_processes(
        |_| {
            let problems = ringway::diagnosis::Diagnosis::from_env().problems;
            let about_memlock = |p: &ringway::diagnosis::Problem| {
                p.what.contains("memlock is 64KiB") && p.remedy.contains("ulimit -l")
            };
            assert!(problems.iter().any(about_memlock), "{problems:?}");
        },
    );
}
