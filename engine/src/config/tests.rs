use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_transport::TcpOptions;

use super::cores::Part;
use super::*;
use crate::units;

const SECRET: &str = "open-sesame";

fn with(name: &str, text: &str) -> Settings {
    Config::default().set(name, text).unwrap().resolve().unwrap()
}

fn refusal(name: &str, text: &str) -> String {
    Config::default().set(name, text).and_then(|config| config.resolve()).unwrap_err().to_string()
}

fn variables(pairs: &[(&str, &str)]) -> Gathered {
    Gathered::from_variables(pairs.iter().map(|&(name, text)| (name.into(), text.into())))
}

fn toml(text: &str) -> Result<Config, ConfigError> {
    let mut gathered = Gathered::default();
    gathered.read_toml(Path::new("job.toml"), text);
    gathered.into_result()
}

fn file(bytes: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

#[track_caller]
fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

#[test]
fn the_reference_page_matches_the_table() {
    let row = |entry: &Entry| format!("| `{}` | `{}` |{} |\n", entry.name, entry.default, entry.help);
    let rows: String = TABLE.iter().map(row).collect();
    let table = format!("| setting | default | meaning |\n|---|---|---|\n{rows}\n");
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md"));
    assert!(page.unwrap().contains(&table), "docs/configuration.md should have this table:\n\n{table}");
}

#[test]
fn code_beats_variables_which_beat_the_file() {
    let file = file("spin = '1us'\nbulk_lanes = 2\nprogress_threads = 2\n");
    let path = file.path().to_str().unwrap();
    let found = variables(&[("RINGWAY_CONFIG", path), ("RINGWAY_SPIN", "2us"), ("RINGWAY_BULK_LANES", "3")]);
    let config = found.into_result().unwrap().spin(Duration::from_micros(3));
    let settings = config.resolve().unwrap();
    assert_eq!(
        (settings.spin.as_micros(), settings.bulk_lanes, settings.progress_threads),
        (3, Some(3), Some(2))
    );

    let origin = |name| config.settings().into_iter().find(|setting| setting.name == name).unwrap().origin;
    assert_eq!(origin("spin"), Origin::Code);
    assert_eq!(origin("bulk_lanes"), Origin::Variable("RINGWAY_BULK_LANES".to_owned()));
    assert_eq!(origin("progress_threads"), Origin::File { path: path.into(), line: 3 });
    assert_eq!(origin("nagle"), Origin::Default);
}

#[test]
fn builder_arguments_arrive_unchanged() {
    let config = Config::default()
        .backend(Backend::Epoll)
        .zero_copy(ZeroCopy::Never)
        .peer_timeout(None)
        .memory_budget(0)
        .ports(7400..=7499)
        .trace("/tmp/a b")
        .dump_signal(libc::SIGUSR2)
        .secret(SECRET)
        .nagle(true)
        .send_buffer(65_537);
    let settings = config.resolve().unwrap();
    assert_eq!((settings.backend, settings.zero_copy), (Backend::Epoll, ZeroCopy::Never));
    assert_eq!((settings.peer_timeout, settings.memory_budget), (None, 0));
    assert_eq!(
        settings.tcp(),
        TcpOptions { nagle: true, send_buffer: Some(65_537), ..TcpOptions::default() }
    );
    assert_eq!((settings.ports, settings.trace), (Some(7400..=7499), Some("/tmp/a b".into())));
    assert_eq!(settings.dump_signal, Some(libc::SIGUSR2));
    assert_eq!(settings.secret.unwrap().as_bytes(), SECRET.as_bytes());
}

#[test]
fn values_may_be_written_as_people_write_them() {
    for (text, bytes) in [("10MB", 10_000_000), (" 1.5 kib ", 1536), ("2M", 2 << 20), ("65_536", 65_536)] {
        assert_eq!(with("memory_budget", text).memory_budget, bytes);
    }
    for (text, micros) in [("50µs", 50), ("0", 0), (".5 MS", 500), ("0.25s", 250_000)] {
        assert_eq!(with("Spin", text).spin.as_micros(), micros);
    }
    assert_eq!(with("peer-timeout", "OFF").peer_timeout, None);
    assert_eq!(with("dump_signal", "sigusr1").dump_signal, Some(libc::SIGUSR1));
    assert_eq!(with("dump_signal", "RTMIN+2").dump_signal, Some(libc::SIGRTMIN() + 2));
    assert_eq!(with("interface", "eth0, fd00::/64,").interface, ["eth0", "fd00::/64"]);
    assert_eq!(with("root", "[::1]:7400").root.unwrap(), "[::1]:7400");
    assert_eq!(with("ports", "7400").ports, Some(7400..=7400));
    assert_eq!(with("cores", "4 - 7, 2").cores, Cores::Shared(Place::Cpus(vec![4..=7, 2..=2])));
    let places = vec![Place::Near(Part::Numa(1)), Place::Near(Part::Nic("enP1".to_owned())), Place::Unpinned];
    assert_eq!(with("cores", "NUMA:1; nic:enP1; none").cores, Cores::PerLocalRank(places));
}

#[test]
fn a_number_is_in_seconds_for_a_duration_and_in_bytes_for_a_size() {
    let with = |name, number| Config::default().set_number(name, number).unwrap().resolve().unwrap();
    assert_eq!(with("Peer-Timeout", 2.5).peer_timeout, Some(Duration::from_millis(2500)));
    assert_eq!(with("spin", 3.0 * 1e-5).spin, Duration::from_micros(30));
    assert_eq!(with("eager_limit", 4096.0).eager_limit, 4096);
    for (name, number) in [("spin", -1.0), ("spin", f64::NAN), ("bulk_lanes", 1.5)] {
        assert_says(Config::default().set_number(name, number).unwrap_err(), &[name, "expected"]);
    }
}

#[test]
fn a_bad_value_names_the_setting_its_origin_and_what_is_allowed() {
    let error = variables(&[("RINGWAY_EAGER_LIMIT", "17MiB")]).into_result().unwrap_err();
    assert_eq!(error.setting(), Some("eager_limit"));
    assert_says(error, &["eager_limit = \"17MiB\" (from RINGWAY_EAGER_LIMIT)", "from 0 to 16MiB"]);
    assert_says(toml("\nspin = 50").unwrap_err(), &["spin = \"50\" (from job.toml, line 2)", "unit"]);
    assert_says(Config::default().bulk_lanes(0).resolve().unwrap_err(), &["the program", "from 1 to 16"]);
    assert_says(Config::default().rank(4).size(4).resolve().unwrap_err(), &["rank = \"4\"", "from 0 to 3"]);
    assert_says(refusal("congestion", "nonesuch"), &["congestion", "may only use", "reno"]);
}

#[test]
fn doubtful_values_are_refused_rather_than_guessed() {
    let doubtful: [(&str, &[&str]); 9] = [
        ("memory_budget", &["1,5MB", "1.000", "-1", "1e6", "MB", ".MB", "", "99999999999999999999999TB"]),
        ("peer_timeout", &["30", "0", "1ns", "1m30s", "9999999999h"]),
        ("cores", &["", "7-4", "1,,2", ";", "0-99999999999", "numa:", "socket:0", "1 2"]),
        ("root", &["node01", "::1:7400", "node01:0", "tcp://node01:7400", ":7400"]),
        ("ports", &["0", "9-8", "65536"]),
        ("interface", &["10.0.0.0/33", "eth0/8", ","]),
        ("dump_signal", &["KILL", "11", "RTMIN+99"]),
        ("trace", &["true", "1"]),
        ("rto_min", &["201ms", "0"]),
    ];
    for (name, texts) in doubtful {
        texts.iter().for_each(|text| assert_says(refusal(name, text), &[name, "expected"]));
    }
}

#[test]
fn a_mistyped_name_gets_a_suggestion() {
    assert_says(refusal("eager_limt", "1"), &["did you mean eager_limit?"]);
    assert_says(refusal("colour", "1"), &["the settings are rank, size"]);
    assert_says(toml("threads = 2").unwrap_err(), &["job.toml, line 1", "did you mean progress_threads?"]);
    assert_says(toml("RINGWAY_SPIN = 0").unwrap_err(), &["did you mean spin?"]);
    for (typed, meant) in [("RINGWAY_CORE", "CORES"), ("ringway_spin", "SPIN"), ("RINGWAY_CONFG", "CONFIG")] {
        let error = variables(&[(typed, "1")]).into_result().unwrap_err();
        assert_says(error, &[typed, &format!("did you mean RINGWAY_{meant}?")]);
    }
}

#[test]
fn empty_and_foreign_variables_are_passed_over() {
    let found = variables(&[
        ("RINGWAY_RANK", ""),
        ("RINGWAY_CONFIG", " "),
        ("RINGWAY_HOME", "/opt/ringway"),
        ("RINGWAY_PORT", "tcp://10.96.0.7:7400"),
        ("SPIN", "often"),
    ]);
    assert_eq!(found.ignored, ["RINGWAY_HOME", "RINGWAY_PORT"]);
    assert!(found.into_result().unwrap().given.is_empty());
}

#[test]
fn the_secret_is_never_shown() {
    let config = Config::default().secret(SECRET);
    let mut shown = vec![format!("{config:?} {:?} {:?}", config.settings(), config.resolve().unwrap())];
    let faulty =
        ["secret = @", "secret = \"@", "secrte = '@'", "secret = ['@']", "secret='@'\nSecret='@'", "@"];
    for text in faulty.into_iter().chain(["job = '''a\nsecret = '@'\n'''", "secret = '@' spin = 1"]) {
        let error = toml(&text.replace('@', SECRET)).unwrap_err();
        shown.push(format!("{error} {error:?}"));
    }
    shown.push(variables(&[("RINGWAY_SECRT", SECRET)]).into_result().unwrap_err().to_string());
    shown.push(refusal("secret", &SECRET.repeat(2000)));
    shown.iter().for_each(|text| assert!(!text.contains(SECRET), "{text}"));
}

#[test]
fn toml_numbers_flags_and_lists_mean_what_they_say() {
    let text = "cores = [[0, 1], ['4-5']]\ninterface = ['a', 'b']\nnagle = true\neager_limit = 0x1_000";
    let settings = toml(text).unwrap().resolve().unwrap();
    let lists = vec![Place::Cpus(vec![0..=0, 1..=1]), Place::Cpus(vec![4..=5])];
    assert_eq!(settings.cores, Cores::PerLocalRank(lists));
    assert_eq!((settings.nagle, settings.eager_limit), (true, 4096));
    assert_eq!(settings.interface, ["a", "b"]);
    let lone_list = toml("cores = [[2, 3]]").unwrap().resolve().unwrap().cores;
    assert_eq!(lone_list, Cores::PerLocalRank(vec![Place::Cpus(vec![2..=2, 3..=3])]));
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let file = file("\u{feff}# tuning\r\n  Peer-Timeout = ' 5 S '  \r\n\r\nBACKEND = 'Epoll'\r\n");
    let settings = Config::from_file(&file).unwrap().resolve().unwrap();
    assert_eq!((settings.peer_timeout, settings.backend), (Some(Duration::from_secs(5)), Backend::Epoll));
}

#[test]
fn a_faulty_file_is_refused_with_the_cause() {
    assert_says(toml("\nmemory_budget = 1MiB").unwrap_err(), &["line 2", "memory_budget = \"16MiB\""]);
    assert_says(toml("spin\u{a0}= 0").unwrap_err(), &["no-break space"]);
    assert_says(toml("[ringway]\nspin = 0").unwrap_err(), &["no sections"]);
    assert_says(toml("spin = 0\nSPIN = 0").unwrap_err(), &["already set at job.toml, line 1"]);
    assert_says(toml("cores = [[[1]]]").unwrap_err(), &["no deeper"]);
    assert_says(toml(&format!("cores = {}", "[".repeat(60_000))).unwrap_err(), &["not valid TOML"]);
    assert_says(Config::from_file(file(b"\xff\xfes\0")).unwrap_err(), &["save it as UTF-8"]);
    assert_says(Config::from_file("/dev/zero").unwrap_err(), &["limit of 64KiB"]);
    assert_says(Config::from_file("/no/such.toml").unwrap_err(), &["/no/such.toml", "No such file"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn sizes_and_durations_survive_being_written(amount: u64, shift in 0..64u32, power in 0..12u32) {
        let bytes = amount << shift;
        prop_assert_eq!(units::parse_size(&format_size(bytes)), Some(bytes));
        let duration = Duration::from_nanos((amount >> shift) / 10u64.pow(power) * 10u64.pow(power));
        prop_assert_eq!(units::parse_duration(&format_duration(duration)), Some(duration));
    }

    #[test]
    fn cpu_lists_survive_being_written(cpus in prop::collection::btree_set(0..64usize, 1..40)) {
        let list: ringway_transport::placement::CpuList = cpus.iter().copied().collect();
        let Ok(Cores::Shared(Place::Cpus(ranges))) = cores::parse(&list.to_string()) else { panic!("{list}") };
        prop_assert!(ranges.into_iter().flatten().eq(cpus));
    }

    #[test]
    fn any_text_is_accepted_or_refused_in_one_printable_line(
        text in "(?s).{0,12}|([0-9]{1,22}|[-,;:._/ +\\x1b]|KiB|ms|numa|RTMIN|İ){0,6}",
    ) {
        for name in [text.as_str()].into_iter().chain(TABLE.iter().map(|entry| entry.name)) {
            let shown = match Config::default().set(name, &text) {
                Ok(config) => format!("{config:?}"),
                Err(error) => error.to_string(),
            };
            prop_assert!(!shown.contains(char::is_control), "{shown:?}");
        }
    }

    #[test]
    fn any_file_is_accepted_or_refused_by_line(
        text in "(spin|cores|secret| = |[\\[\\]{}'\",.#\n\r]|[0-9]{1,3}|é|\\x1b){0,16}",
    ) {
        if let Err(error) = toml(&text) {
            let shown = error.to_string();
            prop_assert!(shown.contains("job.toml, line ") && !shown.contains(char::is_control), "{shown:?}");
        }
    }
}
