//! Where a command gets its overview: from the agent, or else from a scan of its own.

use std::time::Duration;

use anyhow::Result;

use crate::audit::Silences;
use crate::cli::{check, prepare};
use crate::daemon::client;
use crate::daemon::control::Request;
use crate::kernel::pins::{self, Pinned};
use crate::monitor::Monitor;
use crate::monitor::overview::Overview;
use crate::settings::Settings;

const ASKING_PAUSE: Duration = Duration::from_millis(200);
/// After that many, an agent's last figures will have to do.
const MOST_ASKINGS: usize = 50;

pub struct Source<'a> {
    flags: &'a Settings,
    /// Kept so that its measuring goes on from one overview to the next.
    scan: Option<(Settings, Box<Monitor>)>,
}

impl<'a> Source<'a> {
    pub fn new(flags: &'a Settings) -> Self {
        Self { flags, scan: None }
    }

    /// An agent's figures on intruders can be ten seconds old. This has it close a window first.
    pub async fn measured_overview(&mut self, with_users: bool) -> Result<Overview> {
        let settings = self.flags.state_dir_only().settings()?;
        for _ in 0..MOST_ASKINGS {
            // Whatever goes wrong here shows again in asking for the overview.
            if !matches!(client::ask(&settings, Request::Watch), Ok(Some(false))) {
                break;
            }
            tokio::time::sleep(ASKING_PAUSE).await;
        }
        self.overview(with_users).await
    }

    /// Only a scan needs a sound configuration.
    pub async fn overview(&mut self, with_users: bool) -> Result<Overview> {
        if let Some(overview) =
            client::ask(&self.flags.state_dir_only().settings()?, Request::Overview { with_users })?
        {
            return Ok(overview);
        }
        let (settings, monitor) = match &mut self.scan {
            Some(scan) => {
                scan.1.patient_round().await?;
                scan
            }
            none => {
                let settings = prepare(self.flags.clone())?;
                let monitor = check::scan(&settings, false).await?;
                none.insert((settings, monitor.into()))
            }
        };
        monitor.measure().await?;
        let left_in_kernel = match pins::all() {
            Ok(runs) => runs.iter().find_map(Pinned::refusals),
            Err(_) => Some("Only root can see whether the kernel still refuses.".to_owned()),
        };
        Ok(Overview {
            left_in_kernel,
            ..monitor.overview(&Silences::load(&settings.state_dir()), with_users)
        })
    }
}
