//! The commands.

mod clear;
mod connect;
mod doctor;
mod fleet;
mod history;
mod output;
mod packaged;
mod restore;
mod running;
mod serve;
mod status;
mod tables;
mod times;

use std::error::Error;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use clap_complete::Shell;

use crate::config::{self, FollowedFiles, Listen, ServeSettings, Stated};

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
    /// List the suspects across the datacenter, and with --apply remove them
    Sweep(clear::Sweep),
    /// List the instances that match, alive or not, and with --apply remove them
    Purge(clear::Purge),
    /// Check a set-up before it takes traffic, from the same settings as serve
    Doctor(doctor::Doctor),
    /// Check the settings and their certificates, without asking Consul
    Validate(ServeSettings),
    /// Show what is ejected, suspect or stuck, on this host or across the fleet
    Status(status::StatusCommand),
    /// Show the instances that have left, why, and at whose request
    History(history::History),
    /// List instances that have left, and with --apply put them back
    Restore(restore::RestoreCommand),
    /// Write the hosts, their problems and their history to one HTML file
    Report(fleet::ReportCommand),
    /// Stop everything that the shims do by themselves, on every host
    Pause(fleet::PauseCommand),
    /// End a pause
    Resume(fleet::ResumeCommand),
    /// Print completions for a shell
    Completions { shell: Shell },
    /// Print the manual page
    Manual,
}

/// Runs the command that this process's arguments name.
pub fn run() -> ExitCode {
    let is_serve = std::env::args_os()
        .nth(1)
        .is_some_and(|command| command == "serve");
    if !is_serve {
        packaged::adopt_settings();
    }
    let finished = match config::parse::<Cli>() {
        Ok((cli, stated)) => on_runtime(execute(cli.command, stated)),
        // clap reports a request for help as an error too.
        Err(config::Error::Usage(help)) if !help.use_stderr() => {
            Err(config::Error::Usage(help).into())
        }
        Err(error) if is_serve => on_runtime(serve::serve(Err(error), read_settings)),
        Err(error) => Err(error.into()),
    };
    finished.unwrap_or_else(|error| match error.downcast_ref() {
        // clap's own code for bad usage is 2, which `sweep --check` needs for itself.
        Some(config::Error::Usage(usage)) => {
            let _closed_pipe = usage.print();
            ExitCode::from(u8::from(usage.use_stderr()))
        }
        _ => {
            output::complain(&error.to_string());
            ExitCode::FAILURE
        }
    })
}

fn read_settings() -> Result<Stated, config::Error> {
    config::parse::<Cli>().map(|(_, stated)| stated)
}

fn on_runtime(command: impl Future<Output = Finished>) -> Finished {
    // One worker: handing requests between threads would cost more than it gains.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .build()?;
    let finished = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    finished
}

fn validate(settings: &ServeSettings) -> Finished {
    settings.validate()?;
    settings.refuse_loop(&settings.listen)?;
    FollowedFiles::load(settings)?;
    for risk in settings.risks(settings.listen.iter().any(Listen::is_beyond_loopback)) {
        output::complain(&format!("warning: {risk}"));
    }
    output::print("The settings are valid.\n").map(|()| ExitCode::SUCCESS)
}

async fn execute(command: Command, stated: Stated) -> Finished {
    match command {
        Command::Serve(_) => serve::serve(Ok(stated), read_settings).await,
        Command::Validate(settings) => validate(&settings),
        Command::Sweep(sweep) => sweep.run().await,
        Command::Purge(purge) => purge.run().await,
        Command::Doctor(doctor) => doctor.run().await,
        Command::Status(status) => status.run().await,
        Command::History(history) => history.run().await,
        Command::Restore(restore) => restore.run().await,
        Command::Report(report) => report.run().await,
        Command::Pause(pause) => pause.run().await,
        Command::Resume(resume) => resume.run().await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut config::describe::<Cli>(), NAME, &mut script);
            output::print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
        }
        Command::Manual => output::print(&manual()?).map(|()| ExitCode::SUCCESS),
    }
}

/// One page, with a section for each command.
fn manual() -> std::io::Result<String> {
    let mut command = config::describe::<Cli>().disable_help_subcommand(true);
    command.build();
    let mut page = Vec::new();
    let top = clap_mangen::Man::new(command.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        let about = subcommand
            .get_about()
            .map(ToString::to_string)
            .unwrap_or_default();
        let mut options = Vec::new();
        clap_mangen::Man::new(subcommand.clone()).render_options_section(&mut options)?;
        let options = String::from_utf8_lossy(&options).replace(".SH", ".SS");
        page.extend(
            format!(
                ".SH {}\n{about}.\n{options}",
                subcommand.get_name().to_uppercase()
            )
            .bytes(),
        );
    }
    page.extend(b".SH EXIT STATUS\n0 on success, 1 on any failure, and 2 when sweep \\-\\-check finds something.\n");
    Ok(String::from_utf8_lossy(&page).into_owned())
}
