//! The `ringway` command.

fn main() -> std::process::ExitCode {
    ringway_cli::main(std::env::args_os().collect(), None).into()
}
