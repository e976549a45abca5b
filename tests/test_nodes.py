"""`run --hosts`, `check`, `bench` and `stats --job` between the nodes of tests/nodes, with real sshd.

`tests/run nodes` runs these on four slow nodes, and `tests/run cluster` on eight at 1 Gbit/s.
"""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import tempfile
import time
import unittest
import xml.dom.minidom
from pathlib import Path

RINGWAY = os.environ["COMMAND_UNDER_TEST"]
RING = str(Path(RINGWAY).parent / "examples/ring")
RATE_MBIT = int(os.environ["RATE_MBIT"])
HEALTHY_RUNS = int(os.environ.get("HEALTHY_RUNS", 1))
NODES = [f"node{number}" for number in range(len(os.listdir("/run/netns")))]
ALL, THREE = ",".join(NODES), ",".join(NODES[:3])
PATIENCE_S = 120

# Each rank leaves a child in another session, says that it is ready, and waits.
LINGER = "setsid sleep 987 & echo ready; wait"


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def fault(script, repair):
    shell(script)
    try:
        yield
    finally:
        shell(repair)


def command_lines():
    """Those of every process of the cluster, which has process ids of its own."""
    lines = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            lines[int(folder.name)] = (folder / "cmdline").read_bytes().replace(b"\0", b" ").decode()
    return lines


def leftovers():
    return [line for line in command_lines().values() if "sleep 987" in line or RINGWAY in line]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
    return outcome


def pid_of_rank(rank):
    for pid, line in command_lines().items():
        with contextlib.suppress(OSError):
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            if line.startswith(RINGWAY) and f"RINGWAY_RANK={rank}".encode() in variables:
                return pid
    return None


class Terminal:
    """The command, with a terminal of its own."""

    def __init__(self, *words):
        self.pid, self.master = pty.fork()
        if self.pid == 0:
            # A shell's background job inherits this signal as ignored.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.execv(RINGWAY, [RINGWAY, *words])
        self.shown = b""

    def read_until(self, text, count):
        while self.shown.count(text) < count:
            assert select.select([self.master], [], [], PATIENCE_S)[0], self.shown
            self.shown += os.read(self.master, 1000)

    def type(self, keys):
        os.write(self.master, keys)

    def finish(self):
        with contextlib.suppress(OSError):
            self.read_until(b"the end, which is an error", 1)
        status = os.waitpid(self.pid, 0)[1]
        os.close(self.master)
        return os.waitstatus_to_exitcode(status)


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(suffix=" it's $a folder")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def tearDown(self):
        eventually(lambda: not leftovers())

    def start(self, words, *more, on=None, stdin=subprocess.DEVNULL, **variables):
        job = subprocess.Popen(
            [*(["on", on] if on else []), RINGWAY, *words.split(), *more],
            cwd=self.folder,
            env={**os.environ, **variables},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(job.__exit__, None, None, None)
        self.addCleanup(job.kill)
        return job

    def finish(self, job):
        output, errors = job.communicate(timeout=PATIENCE_S)
        return job.returncode, output, errors

    def ringway(self, words, *more, **options):
        return self.finish(self.start(words, *more, **options))

    def by_hand(self, ranks, size, words_of, **variables):
        """Starts these ranks of a job, each on its node."""
        job = {
            "RINGWAY_SIZE": str(size),
            "RINGWAY_ROOT": "10.77.0.1:7400",
            "RINGWAY_SECRET": "x",
            **variables,
        }
        return [self.start(words_of(rank), on=NODES[rank], RINGWAY_RANK=str(rank), **job) for rank in ranks]

    def linger(self, options="", script=LINGER, **variables):
        job = self.start(f"run -n 3 --hosts {THREE} {options} -- sh -c", script, **variables)
        self.assertEqual([job.stdout.readline() for _ in range(3)], ["ready\n"] * 3)
        return job


class Starting(Case):
    def test_ranks_are_dealt_out_in_blocks_and_meet(self):
        (self.folder / "hosts").write_bytes(
            b"# caf\xe9\r\n\r\nnode0 slots=2\r\n root@node1:2 \r\nlocalhost\r\n"
        )
        script = f"echo $RINGWAY_RANK $RINGWAY_LOCAL_RANK/$RINGWAY_LOCAL_SIZE $(hostname); {RING} >&2"
        code, output, errors = self.ringway("run --hostfile hosts -- sh -c", script)
        expected = [
            "0 0/2 node0",
            "1 1/2 node0",
            "2 0/2 node1",
            "3 1/2 node1",
            f"4 0/1 {os.uname().nodename}",
        ]
        self.assertEqual((code, sorted(output.splitlines())), (0, expected), errors)
        self.assertIn("5 ranks", errors)

    def test_arguments_settings_and_the_directory_go_along_as_they_are(self):
        (self.folder / "settings.toml").write_text('spin = "7us"\nnagle = "on"\n')
        words = ["a b", "$(touch x)", "'\"\\", "", "*", "two\nlines"]
        script = 'printf "%s|" "$PWD" $RINGWAY_SPIN $RINGWAY_NAGLE "$ASKED" "$PRIVATE" "$@"'
        variables = {
            "RINGWAY_CONFIG": "settings.toml",
            "RINGWAY_NAGLE": "off",
            "ASKED": "`y`",
            "PRIVATE": "z",
        }
        code, output, _ = self.ringway(
            "run --hosts node1 -x ASKED -- sh -c", script, "sh", *words, **variables
        )
        self.assertEqual(
            (code, output.split("|")), (0, [str(self.folder), "7us", "off", "`y`", "", *words, ""])
        )

    def test_the_secret_is_on_no_command_line(self):
        job = self.linger(script=f"echo $RINGWAY_SECRET >secret-$RINGWAY_RANK; {LINGER}")
        [secret] = {path.read_text().strip() for path in self.folder.glob("secret-*")}
        self.assertEqual(
            (len(secret), [line for line in command_lines().values() if secret in line]), (64, [])
        )
        job.terminate()
        self.assertEqual((self.finish(job)[0], leftovers()), (128 + signal.SIGTERM, []))

    def test_input_reaches_rank_0_and_no_line_of_output_is_lost_or_split(self):
        (self.folder / "input").write_text("".join(f"{number}\n" for number in range(200_000)))
        with open(self.folder / "input") as source:
            code, output, _ = self.ringway(
                f"run --label --hosts {THREE} -- sh -c", "cat; seq 50000", stdin=source
            )
        for rank in range(3):
            lines = [line[4:] for line in output.splitlines() if line.startswith(f"[{rank}] ")]
            numbers = [*range(200_000 if rank == 0 else 0), *range(1, 50_001)]
            self.assertTrue(code == 0 and lines == [str(number) for number in numbers], f"rank {rank}")

    def test_the_rank_that_failed_first_gives_the_status_though_it_exits_last(self):
        script = f"""if [ $RINGWAY_RANK = 1 ]; then
            timeout -s KILL 1 {RINGWAY} bench idle --count 60; sleep 1; echo why >&2; exit 7; fi
            exec {RINGWAY} bench idle --count 60"""
        code, _, errors = self.ringway("run --hosts node0,node1 -- sh -c", script)
        self.assertEqual(code, 7, errors)
        self.assertIn("why\nringway: rank 1 failed (exit status: 7) (on node1)\n", errors)

    def test_a_rank_that_exits_without_joining_fails_the_other_hosts_at_once(self):
        code, _, errors = self.ringway(
            f"run --hosts {THREE} -- sh -c", f"[ $RINGWAY_RANK = 2 ] || exec {RING}"
        )
        self.assertEqual(code, 1)
        self.assertIn("rank 2 exited before it joined the job", errors)

    def test_what_cannot_be_started_is_named_and_nothing_else_runs(self):
        code, _, errors = self.ringway("run --hosts node0,nobody@node1 -- touch started")
        self.assertEqual((code, list(self.folder.iterdir())), (255, []))
        self.assertIn("cannot start ranks on nobody@node1", errors)
        code, _, errors = self.ringway(f"run --hosts {THREE} -- no-such-program")
        self.assertEqual((code, errors.count("no-such-program")), (127, 1))

    def test_what_a_login_prints_does_no_harm(self):
        with fault("echo 'printf welcome' >/run/nodes/.bashrc", "rm /run/nodes/.bashrc"):
            self.assertEqual(self.ringway("run --hosts node0 -- echo hi"), (0, "hi\n", "node0: welcome\n"))

    def test_ctrl_c_reaches_each_rank_and_its_children_once_even_over_a_shared_connection(self):
        child = "trap 'echo caught; sleep 0.3; exit 3' INT; echo ready; while :; do sleep 0.05; done"
        with fault("ssh -MNf node1 >/dev/null 2>&1", "ssh -O exit node1"):
            terminal = Terminal("run", "--hosts", THREE, "--", "sh", "-c", f'trap : INT; sh -c "{child}"')
            terminal.read_until(b"ready", 3)
            terminal.type(b"\x03")
            self.assertEqual((terminal.finish(), terminal.shown.count(b"caught")), (3, 3), terminal.shown)

    def test_on_a_terminal_lines_show_at_once_and_ctrl_z_stops_the_ranks(self):
        def states():
            pids = [pid for pid, line in command_lines().items() if line.startswith("sed ")]
            return [Path(f"/proc/{pid}/stat").read_text().split()[2] for pid in pids]

        terminal = Terminal("run", "--hosts", THREE, "--", "sh", "-c", "(echo x; sleep 987) | sed s/x/ready/")
        terminal.read_until(b"ready\r\n", 3)
        os.kill(terminal.pid, signal.SIGTSTP)
        eventually(lambda: states() == ["T"] * 3)
        os.kill(terminal.pid, signal.SIGCONT)
        eventually(lambda: states() == ["S"] * 3)
        terminal.type(b"\x03")
        self.assertEqual(terminal.finish(), 128 + signal.SIGINT)

    def test_a_reader_that_stalls_does_not_keep_the_job_from_being_ended(self):
        job = self.start(f"run --grace 1 --hosts {THREE} -- sh -c", "setsid sleep 987 & exec yes")
        job.stdout.readline()
        job.terminate()
        self.assertEqual(job.wait(PATIENCE_S), 128 + signal.SIGTERM)

    def test_a_killed_launcher_leaves_no_rank_behind(self):
        for with_supervisor in [False, True]:
            job = self.linger()
            ours = [pid for pid, line in command_lines().items() if line.startswith(f"{RINGWAY} run")]
            for pid in sorted(ours, reverse=True) if with_supervisor else [job.pid]:
                os.kill(pid, signal.SIGKILL)
            eventually(lambda: not leftovers())
            self.assertEqual(job.wait(), -signal.SIGKILL)

    def test_a_broken_connection_ends_the_job_on_both_sides(self):
        job = self.linger(RINGWAY_PEER_TIMEOUT="3s")
        with fault("ip link set port1 nomaster", "ip link set port1 master switch"):
            code, _, errors = self.finish(job)
            eventually(lambda: not leftovers())
        self.assertEqual(code, 255)
        self.assertIn("lost node1", errors)

    def test_each_node_can_start_its_own_part(self):
        script = f"echo $RINGWAY_RANK $RINGWAY_LOCAL_RANK; exec {RING} >&2"
        words = "run -n 5 --nodes 2 --node-rank {} --root 10.77.0.1:7400 -- sh -c"
        # They share a home, and so a key file.
        parts = [
            self.start(words.format(node), script, on=NODES[node], HOME=str(self.folder)) for node in (1, 0)
        ]
        results = [(code, sorted(output.splitlines())) for code, output, _ in map(self.finish, parts)]
        self.assertEqual(results, [(0, ["3 0", "4 1"]), (0, ["0 0", "1 1", "2 2"])])


class Measuring(Case):
    def suspects(self, code, output, errors):
        report = json.loads(output)
        self.assertEqual(code, int(bool(report["suspects"])), errors)
        causes = [
            (it["rank"], it["peer"], [one["cause"] for one in it["findings"]]) for it in report["suspects"]
        ]
        print(f"{causes} after {report['seconds']:.0f} s", flush=True)
        return causes

    def check(self, hosts=ALL):
        return self.suspects(*self.ringway(f"check --hosts {hosts} --json --plot matrix.svg"))

    def test_with_all_well_nobody_is_named(self):
        self.assertEqual([self.check() for _ in range(HEALTHY_RUNS)], [[]] * HEALTHY_RUNS)
        cells = xml.dom.minidom.parse(str(self.folder / "matrix.svg")).getElementsByTagName("rect")
        self.assertEqual(len(cells), 1 + 3 * len(NODES) * (len(NODES) - 1))

    def test_the_node_that_receives_slowly_is_named(self):
        limit = "tc qdisc change dev port2 root tbf rate {}mbit burst 256kb latency 5ms"
        with fault(limit.format(RATE_MBIT * 3 // 10), limit.format(RATE_MBIT)):
            self.assertEqual(self.check(), [(2, None, ["slow"])])

    def test_racks_that_share_an_uplink_are_not_blamed_for_it(self):
        move = "; ".join(f"ip link set port{number} master {{0}}" for number in range(len(NODES) // 2))
        limit = f"root tbf rate {RATE_MBIT}mbit burst 256kb latency 5ms"
        rack = f"""ip link add rack up type bridge; ip link add uplink type veth peer downlink
            ip link set uplink master rack up; ip link set downlink master switch up
            tc qdisc add dev uplink {limit}; tc qdisc add dev downlink {limit}; {move.format("rack")}"""
        with fault(rack, f"ip link delete uplink; ip link delete rack; {move.format('switch')}"):
            self.assertEqual(self.check(), [])

    def test_the_node_that_loses_packets_is_named(self):
        rules = """add table inet lossy; add chain inet lossy arrivals { type filter hook input priority 0; }
            add rule inet lossy arrivals numgen random mod 100 0 drop"""
        with fault(f"on node1 nft '{rules}'", "on node1 nft delete table inet lossy"):
            self.assertEqual(self.check(), [(1, None, ["loss"])])

    def test_the_node_behind_a_switch_port_with_a_small_mtu_is_named(self):
        with fault("ip link set port0 mtu 1300", "ip link set port0 mtu 1500"):
            self.assertEqual(self.check(), [(0, None, ["path_mtu"])])

    def test_under_any_launcher_nodes_that_are_unlike_the_others_are_named(self):
        odd = "on node1 ip link set eth0 mtu {}; on node3 sh -c 'echo {} >/proc/sys/net/ipv4/tcp_recovery'"
        with fault(odd.format(1400, 3), odd.format(1500, 1)):
            first, *others = map(self.finish, self.by_hand(range(4), 4, lambda _: "check --json"))
        self.assertEqual(self.suspects(*first), [(1, None, ["mtu"]), (3, None, ["differs"])])
        self.assertEqual([(code, output) for code, output, _ in others], [(1, "")] * 3)

    def test_a_node_that_never_comes_is_a_finding(self):
        self.assertEqual(self.check("nobody@node0,node1,node2"), [(0, None, ["dead"])])
        jobs = self.by_hand([0, 1], 3, lambda _: "check --json", RINGWAY_START_TIMEOUT="2s")
        self.assertEqual(self.suspects(*self.finish(jobs[0])), [(2, None, ["dead"])])

    def test_a_node_that_dies_meanwhile_is_a_finding(self):
        job = self.start(f"check --hosts {ALL} --json")
        victim = eventually(lambda: pid_of_rank(2))
        eventually(lambda: self.ringway(f"stats {victim}")[0] == 0)
        os.kill(victim, signal.SIGKILL)
        self.assertEqual(self.suspects(*self.finish(job)), [(2, None, ["dead"])])

    def test_a_benchmark_of_all_pairs_says_where_it_ran(self):
        words = (
            "bench stream --pairs --bytes 16KiB --seconds 2 --hosts node0:2,node1:2 --json --plot pairs.svg"
        )
        code, output, errors = self.ringway(words)
        lines = [json.loads(line) for line in output.splitlines()]
        self.assertEqual((code, [line["second"] for line in lines]), (0, [1, 2, None]), errors)
        for line in lines:
            self.assertEqual((line["pairs"], line["hosts"], line["lanes"]), (2, NODES[:2], ["tcp"]))
            self.assertEqual([place["card"]["name"] for place in line["places"]], ["eth0"] * 4)
        self.assertIn("ranks 2-3 on node1 (eth0 10.77.0.2", (self.folder / "pairs.svg").read_text())

    def test_ranks_with_different_arguments_say_so(self):
        jobs = self.by_hand([0, 1], 2, lambda rank: ["bench stream --bytes 1KiB", "bench latency"][rank])
        for code, _, errors in map(self.finish, jobs):
            self.assertEqual(code, 1)
            self.assertIn("rank 0 runs `bench stream --bytes 1024`, but rank 1 runs `bench latency`", errors)


class Diagnosing(Case):
    def test_any_host_shows_the_whole_job_and_whom_it_waits_for(self):
        job = self.start(f"bench idle --count 100 --hosts {THREE}")
        pid = eventually(lambda: pid_of_rank(2))
        answer = "Everybody waits for rank 1 on node1"
        eventually(lambda: answer in self.ringway(f"stats {pid} --job", on="node2")[1])
        report = json.loads(self.ringway(f"stats {pid} --job --json", on="node2")[1])
        self.assertEqual([rank["host"] for rank in report["ranks"]], NODES[:3])
        self.assertEqual([(it["kind"], it["ranks"]) for it in report["holdups"]], [("waited_for", [1])])
        screen = self.ringway("top --job --interval 0.1", on="node0")[1]
        self.assertIn(answer, screen)
        self.assertEqual([line[:6] for line in screen.splitlines()[-3:]], [" node0", ">node1", " node2"])
        job.terminate()
