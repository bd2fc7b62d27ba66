fn main() -> std::process::ExitCode {
    quanty::ctl::main()
}
