//! `devlease`: the commands for people.

fn main() -> std::process::ExitCode {
    // Named only here, so that the other programs link no HTTP or TLS.
    devlease_transfer::serve_if_asked();
    devlease::cli::main()
}
