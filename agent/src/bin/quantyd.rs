fn main() -> std::process::ExitCode {
    quanty::supervise_if_requested().unwrap_or_else(quanty::daemon::main)
}
