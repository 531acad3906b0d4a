//! `allocguard status`: the node on one screen.

mod screen;
mod source;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use clap::ColorChoice;

use self::screen::Screen;
pub use self::source::Source;
use super::{Format, Output};
use crate::settings::Settings;

const REFRESH: Duration = Duration::from_secs(2);
pub const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Draw it anew every two seconds
    #[arg(long, short)]
    watch: bool,
    /// Show every line of each list, also past one screen
    #[arg(long, short)]
    all: bool,
    /// When to use colour; NO_COLOR turns it off too
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(options: Options) -> Result<u8> {
    let is_terminal = io::stdout().is_terminal();
    let has_colour = match options.color {
        ColorChoice::Auto => is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        choice => choice == ColorChoice::Always,
    };
    let clear =
        if options.watch && is_terminal && options.output.output == Format::Text { CLEAR } else { "" };
    loop {
        let overview = Source::new(&options.settings).overview(false).await?;
        let screen = Screen { overview: &overview, has_colour, shows_all: options.all };
        if !(options.output.try_print(&overview, || clear.to_owned() + &screen.draw())? && options.watch) {
            return Ok(0);
        }
        tokio::time::sleep(REFRESH).await;
    }
}
