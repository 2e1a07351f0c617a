//! The commands.

mod clear;
mod connect;
mod doctor;
mod history;
mod output;
mod running;
mod serve;
mod status;

use std::error::Error;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use clap_complete::Shell;

use crate::config::{self, ServeSettings};

const NAME: &str = env!("CARGO_PKG_NAME");

/// A command's exit code, or why it could not do its work.
type Finished = Result<ExitCode, Box<dyn Error>>;

#[derive(Parser)]
#[command(name = NAME, version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(ServeSettings),
    /// List stale instances across the datacenter, and with --apply remove them
    Sweep(clear::Sweep),
    /// List the instances that match, stale or not, and with --apply remove them
    Purge(clear::Purge),
    /// Check a set-up before it takes traffic, from the same settings as serve
    Doctor(doctor::Doctor),
    /// Show a running shim's pending, stuck and recent repairs
    Status(status::Status),
    /// Show the instances that a running shim has seen leave, why, and at whose request
    History(history::History),
    /// Print completions for a shell
    Completions { shell: Shell },
    /// Print the manual page
    Manual,
}

/// Runs the command that this process's arguments name.
pub fn run() -> ExitCode {
    let finished = match config::parse::<Cli>() {
        Ok(cli) => execute(cli.command),
        // clap's own code for bad usage is 2, which `sweep --check` needs for itself.
        Err(config::Error::Usage(usage)) => {
            let _closed_pipe = usage.print();
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
        Err(error) => Err(error.into()),
    };
    finished.unwrap_or_else(|error| {
        output::complain(&error.to_string());
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> Finished {
    // One worker: handing requests between threads would cost more than it gains.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(4).build()?;
    let finished = runtime.block_on(async {
        match command {
            Command::Serve(settings) => serve::serve(settings).await,
            Command::Sweep(sweep) => sweep.run().await,
            Command::Purge(purge) => purge.run().await,
            Command::Doctor(doctor) => doctor.run().await,
            Command::Status(status) => status.run().await,
            Command::History(history) => history.run().await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut config::describe::<Cli>(), NAME, &mut script);
                output::print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
            }
            Command::Manual => output::print(&manual()?).map(|()| ExitCode::SUCCESS),
        }
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    finished
}

/// One page, with a section for each command.
fn manual() -> std::io::Result<String> {
    let mut command = config::describe::<Cli>().disable_help_subcommand(true);
    command.build();
    let (mut page, top) = (Vec::new(), clap_mangen::Man::new(command.clone()));
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        let about = subcommand.get_about().map(ToString::to_string).unwrap_or_default();
        let mut options = Vec::new();
        clap_mangen::Man::new(subcommand.clone()).render_options_section(&mut options)?;
        let options = String::from_utf8_lossy(&options).replace(".SH", ".SS");
        page.extend(format!(".SH {}\n{about}.\n{options}", subcommand.get_name().to_uppercase()).bytes());
    }
    page.extend(b".SH EXIT STATUS\n0 on success, 1 on any failure, and 2 when sweep \\-\\-check finds something.\n");
    Ok(String::from_utf8_lossy(&page).into_owned())
}
