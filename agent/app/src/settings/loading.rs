//! Filling what the command line left open from the configuration file, and checking the result.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::mistakes::{self, Lined, Mistakes};
use super::{Settings, infrastructure};
use crate::host::container;
use crate::text;

const DEFAULT_FILES: [&str; 2] = ["/etc/allocguard/config.toml", "/etc/allocguard/config.yaml"];
const DAY: u64 = 86_400;

/// For the commands that need no other setting.
#[derive(clap::Args)]
pub struct StateDir {
    /// Configuration file, TOML or YAML [default: /etc/allocguard/config.toml, if it exists]
    #[arg(long, env = "ALLOCGUARD_CONFIG", value_name = "FILE", global = true)]
    config: Option<PathBuf>,

    /// The agent's folder for its journal [default: /var/lib/allocguard]
    #[arg(long, env = "ALLOCGUARD_STATE_DIR", value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

impl StateDir {
    /// Mistakes in other keys are no obstacle: the agent may still run on an earlier configuration.
    pub fn settings(&self) -> Result<Settings> {
        let flags = Settings {
            config: self.config.clone(),
            state_dir: self.state_dir.clone(),
            ..Settings::default()
        };
        match flags.clone().merge_file() {
            Ok((settings, ..)) => Ok(settings),
            Err(_) if self.config.is_none() => Ok(flags),
            Err(error) => Err(error),
        }
    }
}

impl Settings {
    pub fn load(self) -> Result<Self> {
        let in_flags = self.mistakes("");
        let (settings, mut lined, content) = self.merge_file()?;
        let is_a_flags = |message: &String| in_flags.iter().any(|(_, own)| own == message);
        let more = settings.mistakes(&content).into_iter();
        lined.extend(more.map(|(line, message)| (if is_a_flags(&message) { 0 } else { line }, message)));
        if lined.is_empty() {
            return Ok(settings);
        }
        let file = settings
            .file()
            .map_or("these settings".to_owned(), |path| text::inert(&path.display().to_string()));
        Err(Mistakes(format!("cannot use {file}:{}", mistakes::list(lined))).into())
    }

    /// Loads the settings with as much of the file as can be used.
    pub fn load_what_is_valid(self) -> Self {
        self.clone().merge_file().map_or(self, |(settings, ..)| settings)
    }

    pub fn state_dir_only(&self) -> StateDir {
        StateDir { config: self.config.clone(), state_dir: self.state_dir.clone() }
    }

    /// Whether the operator has said which agent's state is meant.
    pub fn names_state_dir(&self) -> bool {
        self.state_dir.is_some()
    }

    fn file(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| DEFAULT_FILES.iter().map(PathBuf::from).find(|path| path.exists()))
    }

    /// Merges the file in. Returns the result, the file's mistakes and its content.
    fn merge_file(self) -> Result<(Self, Lined, String)> {
        let Some(path) = self.file() else { return Ok((self, Vec::new(), String::new())) };
        let place = if self.config.is_some() { container::own_file(&path) } else { path.clone() };
        let read = || {
            let (content, _) = text::read_typed(&place)?;
            let (lined, file) = match text::parse_document(&path, &content) {
                Ok(file) => (Vec::new(), file),
                Err(error) => {
                    mistakes::diagnose(&path, &content).filter(|(lined, _)| !lined.is_empty()).ok_or(error)?
                }
            };
            anyhow::Ok((self.over(Self::beside(file, &place)), lined, content))
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// A relative path in the file is relative to it.
    fn beside(mut file: Self, path: &Path) -> Self {
        let named = [
            &mut file.ledger,
            &mut file.kubeconfig,
            &mut file.nomad_token_file,
            &mut file.state_dir,
            &mut file.kubelet_config,
        ];
        for named in named.into_iter().flatten().chain(file.sinks.iter_mut().flat_map(|sink| sink.files())) {
            *named = path.with_file_name("").join(&named);
        }
        file
    }

    /// Returns the mistakes, each with its line in this `content`.
    fn mistakes(&self, content: &str) -> Lined {
        let mut found = Vec::new();
        let line = |key: &str, earlier| mistakes::lines_of(content, key).nth(earlier).unwrap_or(0);
        let mut note = |key: &str, message: String| found.push((line(key, 0), message));
        for (key, value, least, most) in [
            ("lease", self.lease, 10, 366 * DAY),
            ("longest_hold", self.longest_hold, 10, DAY),
            ("plugin_grace", self.plugin_grace, 1, 300),
            ("topology_period", self.topology_period, 1, DAY),
            ("taint_after", self.taint_after, 1, DAY),
            ("journal_age", self.journal_age, 60, 3660 * DAY),
        ] {
            if value.is_some_and(|value: Duration| !(least..=most).contains(&value.as_secs())) {
                let shown = |seconds: u64| {
                    if seconds >= DAY { format!("{}d", seconds / DAY) } else { format!("{seconds}s") }
                };
                note(key, format!("{key} must be from {} to {}", shown(least), shown(most)));
            }
        }
        if self.intrusion_threshold.is_some_and(|value| value.as_millis() < 1 || value.as_secs() > DAY) {
            note("intrusion_threshold", "intrusion_threshold must be from 1ms to 1d".to_owned());
        }
        if !(1..=100).contains(&self.taint_share()) {
            note("taint_share", "taint_share must be a percentage from 1 to 100".to_owned());
        }
        let pool = self.pool();
        if !crate::clients::kubernetes::is_name(pool) || pool.ends_with(['.', '-']) || pool.len() > 63 {
            note(
                "pool",
                "pool must be at most 63 letters and digits, with dots or dashes between them".to_owned(),
            );
        }
        if self.journal_limits().bytes < 1 << 20 {
            note("journal_size", "journal_size must be at least 1Mi".to_owned());
        }
        for error in self.infrastructure.iter().filter_map(|pattern| infrastructure::validate(pattern).err())
        {
            note("infrastructure", error.to_string());
        }
        let devices: Vec<_> = self.managed_devices.iter().map(PathBuf::from).collect();
        for (key, paths) in [
            ("managed_devices", &devices),
            ("socket_dirs", &self.socket_dirs),
            ("nri_sockets", &self.nri_sockets),
        ] {
            for path in paths.iter().filter(|path| path.is_relative()) {
                note(key, format!("{path:?} in {key} is not an absolute path"));
            }
        }
        if let Err(error) = self.log_level() {
            note("log_level", error.to_string());
        }
        let (sinks, mut names) = (self.sinks(), BTreeSet::new());
        for (index, sink) in sinks.iter().enumerate() {
            // Those that are only a URL come first.
            let line = match (index + self.sinks.len()).checked_sub(sinks.len()) {
                Some(earlier) if sink.has_url() => {
                    line("url", self.sinks.iter().take(earlier).filter(|sink| sink.has_url()).count())
                }
                Some(earlier) => line("kind", earlier),
                None => line(&format!("{}_url", sink.name()), 0),
            };
            let twice = (!names.insert(sink.name().to_owned()))
                .then(|| "there are two of that name; give each its own".to_owned());
            for error in sink.mistakes().into_iter().chain(twice) {
                found.push((line, format!("sink {}: {error}", sink.name())));
            }
        }
        found
    }

    /// Flags and variables win over the file.
    fn over(mut self, file: Self) -> Self {
        merge::Merge::merge(&mut self, file);
        self
    }
}

#[cfg(test)]
mod tests {
    use allocguard_core::model::{Mode, Rule, WorkloadName};

    use super::*;

    fn load(name: &str, content: &str, flags: Settings) -> Result<Settings> {
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join(name), content)?;
        Settings { config: Some(dir.path().join(name)), ..flags }.load()
    }

    #[test]
    fn flags_win_over_the_file() {
        let flags = Settings { mode: Some(Mode::Repair), ..Settings::default() };
        let settings = load("a.toml", "mode = \"enforce\"\r\nlease = \"5m\"\r\n", flags).unwrap();
        assert_eq!((settings.modes().default, settings.lease().as_secs()), (Mode::Repair, 300));
    }

    #[test]
    fn a_sound_line_is_not_blamed() {
        let sink = |name, url| format!("[[sink]]\nname = '{name}'\nkind = 'otlp'\nurl = '{url}'\n");
        let toml = format!(
            "lease = '5m'\nwebhook_url = 'x'\n{}{}",
            sink("a", "http://a"),
            sink("b", "http://a:88080")
        );
        let flags = Settings { lease: Some(Duration::from_secs(1)), ..Settings::default() };
        let error = load("a.toml", &toml, flags).unwrap_err().to_string();
        let starts = ["  lease must", "  line 2: sink webhook", "  line 10: sink b"];
        assert!(
            error.lines().count() == 4
                && error.lines().skip(1).zip(starts).all(|(line, start)| line.starts_with(start)),
            "{error}"
        );
    }

    #[test]
    fn a_sink_without_a_url_does_not_shift_the_blame() {
        let toml =
            "[[sink]]\nkind = 'journald'\n[[sink]]\nkind = 'syslog'\nurl = 'x'\n[[sink]]\nkind = 'webhook'\n";
        let error = load("a.toml", toml, Settings::default()).unwrap_err().to_string();
        let places: Vec<_> = error.lines().skip(1).filter_map(|line| line.split(": it").next()).collect();
        assert_eq!(places, ["  line 5: sink syslog", "  line 7: sink webhook"]);
    }

    #[test]
    fn an_empty_node_name_is_the_hosts() {
        let settings = load("a.toml", "node_name = ''", Settings::default()).unwrap();
        assert_eq!(nix::unistd::gethostname().unwrap(), *settings.node_name());
    }

    #[test]
    fn overrides_only_make_milder() {
        let yaml = "mode: repair\noverride:\n- {namespace: test, mode: audit}\n- {subject: device, mode: enforce}\n- {workload: prod/web, mode: audit}\n";
        let modes = load("config", yaml, Settings::default()).unwrap().modes();
        let of = |rule, name: &str| {
            let namespace = name.split('/').next().map(Into::into);
            modes.of(rule, Some(&WorkloadName { name: name.into(), namespace, ..Default::default() }))
        };
        assert_eq!(of(Rule::DeviceForeign, "prod/db/main"), Mode::Repair);
        let names = ["test/db/main", "prod/web/main", "prod/web-2/main"];
        assert_eq!(names.map(|name| of(Rule::CpuDrift, name)), [Mode::Audit, Mode::Audit, Mode::Repair]);
    }

    #[test]
    fn all_mistakes_are_reported_at_once_with_their_lines() {
        let toml = "mode = 'enforse'\nlisten_on = 1\nlease = '1s'\n[[override]]\nmode = 'audit'\n[[override]]\nmode = 'adit'\nnamspace = 'a'\n\
                    [[sink]]\nname = 'otlp'\n";
        let yaml = "mode: enforse\nlisten_on: 1\nlease: 1s\noverride:\n- mode: audit\n# mode: x\n- mode: 'adit'\n  namspace: a\nsink:\n- name: otlp\n";
        for (name, content) in [("a.toml", toml), ("a.yaml", yaml)] {
            let error = load(name, content, Settings::default()).unwrap_err().to_string();
            let (heading, list) = error.split_once('\n').unwrap();
            assert!(heading.contains(name), "{error}");
            assert_eq!(
                list.lines().map(str::trim).collect::<Vec<_>>(),
                [
                    "line 1: mode: unknown value `enforse`; the nearest valid one is `enforce`",
                    "line 2: unknown key `listen_on`; the nearest valid one is `listen`",
                    "line 3: lease must be from 10s to 366d",
                    "line 7: override: unknown value `adit`; the nearest valid one is `audit`",
                    "line 8: override: unknown key `namspace`; the nearest valid one is `namespace`",
                    "line 9: sink: missing field `kind`",
                ],
            );
        }
    }

    #[test]
    fn no_error_repeats_a_sinks_url() {
        for url in ["http://me:secret@host/", "host/secret"] {
            let error = load("a.toml", &format!("webhook_url = '{url}'"), Settings::default())
                .unwrap_err()
                .to_string();
            assert!(error.contains("sink webhook") && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn infrastructure_is_matched_by_namespace_and_pod() {
        let settings = Settings { infrastructure: vec!["gpu/dcgm-*".into()], ..Settings::default() };
        let name = |namespace: &str| WorkloadName {
            namespace: Some(namespace.into()),
            pod: Some("dcgm-x7".into()),
            ..Default::default()
        };
        assert!(settings.is_infrastructure(&name("gpu")));
        assert!(!settings.is_infrastructure(&name("default")));
    }

    #[test]
    fn fuzz_settings() {
        let samples = [
            "mode = 'enforce'\nlease = '5m'\nshared_cpus = '1'\njournal_size = '16Mi'\n[[override]]\nsubject = 'memory'\nmode = 'audit'\n",
            "mode: repair\nlisten: 127.0.0.1:1\nsink:\n- {name: a, kind: webhook, url: 'http://localhost:1/a'}\n",
        ];
        crate::fuzz::text(&samples, |text| load("config", text, Settings::default()).is_ok());
    }
}
