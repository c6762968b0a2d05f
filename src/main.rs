fn main() -> std::process::ExitCode {
    tenure::cli::main(std::env::args_os().collect()).into()
}
