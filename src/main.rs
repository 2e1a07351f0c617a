//! The `consul-shim` command.

fn main() -> std::process::ExitCode {
    consul_shim::run()
}
