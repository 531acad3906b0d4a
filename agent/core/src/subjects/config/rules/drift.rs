//! The kubelet's files, its running values and its checkpoints must agree.

use crate::model::{
    Config, CpuSet, Fault, Key, Quantity, Rule, SavedPolicy, Setting, Severity, has_option, optional_in_key,
};

const CPU_AMOUNTS: [Key; 2] = [Key::KubeCpu, Key::SystemCpu];
const RESERVATION: [Key; 4] = [Key::ReservedCpus, Key::CpuOptions, Key::KubeCpu, Key::SystemCpu];
const STRICT: &str = "strict-cpu-reservation";

/// Why the next kubelet will not start, and how to avoid that.
struct Failure {
    /// The settings that can be behind it.
    keys: Vec<Key>,
    text: String,
    /// It lies with a checkpoint that a boot deletes, so an edit behind it only awaits that boot.
    ends_at_boot: bool,
}

impl Failure {
    fn new(keys: &[Key], text: String) -> Self {
        Self { keys: keys.into(), text, ends_at_boot: false }
    }
}

/// Why a kubelet on the static policy turns down its checkpoint.
#[derive(PartialEq)]
enum Misfit {
    Offline(CpuSet),
    Unlisted(CpuSet),
    ReservedAndGiven(CpuSet),
    ReservedAndShared(CpuSet),
    /// Which CPUs an amount stands for is the kubelet's choice, so only their number is known.
    Amount(Quantity),
    NoPool,
}

impl Misfit {
    fn cause(&self) -> String {
        match self {
            Self::Offline(cpus) => format!("its checkpoint has CPUs {cpus}, which are not online"),
            Self::Unlisted(cpus) => format!("its checkpoint lacks CPUs {cpus}, which are online"),
            Self::ReservedAndGiven(cpus) => {
                format!("its checkpoint gives the reserved CPUs {cpus} to a container")
            }
            Self::ReservedAndShared(cpus) => {
                format!("its checkpoint has the strictly reserved CPUs {cpus} in the shared pool")
            }
            Self::Amount(cpus) => format!("its checkpoint does not fit a reservation of {cpus} CPUs"),
            Self::NoPool => "its checkpoint has no CPU left in the shared pool".to_owned(),
        }
    }

    /// What ends it with no drain.
    fn way_back(&self) -> &'static str {
        match self {
            Self::Offline(_) => "bring them online, or ",
            Self::Unlisted(_) => "take them offline, or ",
            Self::ReservedAndGiven(_) => "delete that container's pod, or ",
            Self::NoPool => "delete a pod that has exclusive CPUs, or ",
            Self::ReservedAndShared(_) | Self::Amount(_) => "",
        }
    }
}

fn shown(value: &str) -> &str {
    if value.is_empty() { "unset" } else { value }
}

pub fn faults(config: &Config, online: &CpuSet) -> Vec<Fault> {
    if let Some(bad) = &config.unreadable {
        let message = format!(
            "{} cannot be read, so the kubelet's next restart will fail: {}; correct the file.",
            bad.file, bad.cause
        );
        let fault = Fault::new(Rule::ConfigDrift, message).with_severity(Severity::Critical);
        return vec![fault.by(bad.writer.as_ref()).about(format!("{} {}", bad.file, bad.cause))];
    }
    let online = config.online.as_ref().unwrap_or(online);
    let mut failures = config.failures(online);
    let next = config.misfit(online, |key| config.value(key).or(config.in_force(key)));
    let unedited = config.misfit(online, |key| config.in_force(key).or(config.value(key)));
    let mut rejection = None;
    match next.zip(config.kept(Key::CpuPolicy)) {
        Some((misfit, saved)) if unedited.as_ref() == Some(&misfit) => {
            rejection = Some(config.describe_rejection(&misfit, saved));
        }
        Some((misfit, saved)) => {
            failures.push(config.checkpoint_failure(&RESERVATION, Key::CpuPolicy, saved, &misfit.cause()));
        }
        None => {}
    }
    let fault = |(key, setting): (&Key, &Setting)| {
        let is_behind = |failure: &&Failure| match failure.keys.iter().any(|key| config.differs(*key)) {
            true => failure.keys.contains(key) && config.differs(*key),
            false => failure.keys.first() == Some(key),
        };
        let failure = failures.iter().find(is_behind);
        (failure.is_some() || config.differs(*key)).then(|| config.describe(*key, setting, failure))
    };
    config.on_disk.iter().filter_map(fault).chain(rejection).collect()
}

/// Why a kubelet would not start from these files, told without regard to any kubelet that runs.
pub fn obstacles_to_start(config: &Config, online: &CpuSet) -> Vec<String> {
    let of_setting = |failure: Failure| match failure.keys.first().and_then(|key| config.on_disk.get(key)) {
        Some(setting) => format!("{} is {}, but {}", setting.spelling, shown(&setting.value), failure.text),
        None => failure.text,
    };
    let misfit = config.misfit(online, |key| config.value(key)).zip(config.kept(Key::CpuPolicy));
    let of_checkpoint = misfit.map(|(misfit, saved)| {
        format!("{}; {}{}", misfit.cause(), misfit.way_back(), config.removal(Key::CpuPolicy, saved))
    });
    config.failures(online).into_iter().map(of_setting).chain(of_checkpoint).collect()
}

impl Config {
    fn value(&self, key: Key) -> Option<&str> {
        Some(&self.on_disk.get(&key)?.value)
    }

    /// The checkpoint that the next kubelet will find.
    fn kept(&self, key: Key) -> Option<&SavedPolicy> {
        match key {
            _ if self.discarded.contains(&key) => None,
            Key::CpuPolicy => self.cpu_checkpoint.as_ref(),
            Key::MemoryPolicy => self.memory_checkpoint.as_ref(),
            _ => None,
        }
    }

    /// A kubelet does not start under another policy than its checkpoint's.
    fn in_force(&self, key: Key) -> Option<&str> {
        self.running.get(&key).or(self.kept(key).map(|saved| &saved.policy)).map(String::as_str)
    }

    fn differs(&self, key: Key) -> bool {
        let is_overridden =
            CPU_AMOUNTS.contains(&key) && self.value(Key::ReservedCpus).is_some_and(|cpus| !cpus.is_empty());
        !is_overridden && self.value(key).zip(self.in_force(key)).is_some_and(|(new, old)| new != old)
    }

    fn removal(&self, policy: Key, checkpoint: &SavedPolicy) -> String {
        match self.discarded_at_boot.contains(&policy) {
            true => format!("drain the node and reboot it, which deletes {}", checkpoint.file),
            false => format!("drain the node, stop the kubelet and delete {} first", checkpoint.file),
        }
    }

    fn checkpoint_failure(&self, keys: &[Key], policy: Key, saved: &SavedPolicy, cause: &str) -> Failure {
        let text = format!("{cause}; {}", self.removal(policy, saved));
        Failure { ends_at_boot: self.discarded_at_boot.contains(&policy), ..Failure::new(keys, text) }
    }

    /// A CPU checkpoint that no known edit has spoilt.
    fn describe_rejection(&self, misfit: &Misfit, saved: &SavedPolicy) -> Fault {
        let (cause, removal) = (misfit.cause(), self.removal(Key::CpuPolicy, saved));
        let message =
            format!("The kubelet's next restart will fail, since {cause}; {}{removal}.", misfit.way_back());
        // An edit from before any agent ran cannot be told from the running values.
        let may_await_boot = self.discarded_at_boot.contains(&Key::CpuPolicy)
            && self.is_untried
            && RESERVATION.iter().any(|key| self.in_force(*key).is_none())
            && !matches!(misfit, Misfit::Offline(_) | Misfit::NoPool);
        let severity = if may_await_boot { Severity::Warning } else { Severity::Critical };
        Fault::new(Rule::ConfigDrift, message).about(format!("{cause} {severity}")).with_severity(severity)
    }

    fn describe(&self, key: Key, setting: &Setting, failure: Option<&Failure>) -> Fault {
        let Setting { spelling, value, file, writer, .. } = setting;
        let place = file.as_ref().map_or("by default".to_owned(), |file| format!("in {file}"));
        let mut message = format!("{spelling} is {} {place}", shown(value));
        message.extend(writer.as_ref().map(|writer| format!(" since an edit by {writer}")));
        let in_force = self.in_force(key).map(shown);
        message.extend(
            in_force
                .filter(|_| self.differs(key))
                .map(|old| format!(", but the kubelet was started with {old}")),
        );
        message += &match failure {
            Some(failure) if failure.ends_at_boot => {
                format!(
                    "; that needs a reboot, and a restart of the kubelet alone will fail, since {}.",
                    failure.text
                )
            }
            Some(failure) => format!("; the next restart will fail, since {}.", failure.text),
            None if key == Key::CgroupDriver => {
                "; revert the edit, or drain the node and restart the kubelet and the runtime on one driver."
                    .to_owned()
            }
            // A partitioned kubelet is not known to accept even its own checkpoint.
            None if self.is_partitioned && self.discarded_at_boot.contains(&Key::CpuPolicy) => {
                "; reboot the node, or revert the edit.".to_owned()
            }
            None => "; restart the kubelet, or revert the edit.".to_owned(),
        };
        let is_critical = failure.is_some_and(|failure| !failure.ends_at_boot);
        let fault = Fault::new(Rule::ConfigDrift, message)
            .by(writer.as_ref())
            .about(format!("{} {value} {} {is_critical}", key.in_finding_key(), optional_in_key(in_force)))
            .with_severity(if is_critical { Severity::Critical } else { Severity::Warning });
        Fault { expected: in_force.map(str::to_owned), observed: Some(shown(value).to_owned()), ..fault }
    }

    /// The likeliest cause comes first.
    fn failures(&self, online: &CpuSet) -> Vec<Failure> {
        let flaws = self
            .on_disk
            .iter()
            .filter(|_| self.is_untried)
            .filter_map(|(key, setting)| Some(Failure::new(&[*key], setting.flaw.clone()?)));
        let policies = [Key::CpuPolicy, Key::MemoryPolicy].into_iter().filter_map(|key| {
            let saved =
                self.kept(key).filter(|saved| self.value(key).is_some_and(|new| new != saved.policy))?;
            let cause = format!("its checkpoint has the policy {}", saved.policy);
            Some(self.checkpoint_failure(&[key], key, saved, &cause))
        });
        let mut failures: Vec<_> = flaws.chain(self.offline_reservation(online)).chain(policies).collect();
        if self.is_untried {
            failures.extend([self.cpu_failure(), self.memory_failure()].into_iter().flatten());
        }
        // What a boot does not end must not hide behind what it does.
        failures.sort_by_key(|failure| failure.ends_at_boot);
        failures
    }

    /// A CPU can go offline under files that a kubelet has started from.
    fn offline_reservation(&self, online: &CpuSet) -> Option<Failure> {
        let offline = &self.value(Key::ReservedCpus)?.parse::<CpuSet>().ok()? - online;
        let text = format!("only CPUs {online} are online; reserve some of those, or bring {offline} online");
        (!online.is_empty() && !offline.is_empty()).then(|| Failure::new(&[Key::ReservedCpus], text))
    }

    fn cpu_failure(&self) -> Option<Failure> {
        let (options, reserved) = (self.value(Key::CpuOptions)?, self.value(Key::ReservedCpus)?);
        if self.value(Key::CpuPolicy)? != "static" {
            let text = "the policy none takes no options; remove them".to_owned();
            return (!options.is_empty()).then(|| Failure::new(&[Key::CpuOptions, Key::CpuPolicy], text));
        }
        let keys = [Key::ReservedCpus, Key::KubeCpu, Key::SystemCpu, Key::CpuPolicy];
        let text = "the static policy needs reserved CPUs; set reservedSystemCPUs".to_owned();
        (reserved.is_empty() && CPU_AMOUNTS.iter().all(|key| self.value(*key) == Some("")))
            .then(|| Failure::new(&keys, text))
    }

    /// What a kubelet with these values would find. A test that needs a value which is not known is left out.
    fn misfit<'a>(&self, online: &CpuSet, value: impl Fn(Key) -> Option<&'a str>) -> Option<Misfit> {
        let (pool, all) = self.saved_cpus.as_ref().filter(|_| !online.is_empty())?;
        value(Key::CpuPolicy).filter(|policy| *policy == "static")?;
        let some = |cpus: CpuSet| Some(cpus).filter(|cpus| !cpus.is_empty());
        let (absent, in_transit) = (online - all, &self.cpus_in_transit);
        let unlisted = &absent - in_transit;
        let is_strict = match self.is_partitioned {
            true => Some(true),
            false => value(Key::CpuOptions).map(|options| has_option(options, STRICT)),
        };
        let reserved = value(Key::ReservedCpus).and_then(|cpus| cpus.parse::<CpuSet>().ok());
        let by_name = || {
            let reserved = some(reserved.clone()?)?;
            let given = some(&reserved & &(all - pool)).map(Misfit::ReservedAndGiven);
            given.or_else(|| {
                is_strict.filter(|is_strict| *is_strict)?;
                let shared = some(&reserved & pool).map(Misfit::ReservedAndShared);
                shared.or_else(|| some(&unlisted - &reserved).map(Misfit::Unlisted))
            })
        };
        let by_amount = || {
            reserved.as_ref().filter(|cpus| cpus.is_empty())?;
            let amounts = CPU_AMOUNTS.map(|key| Some(value(key)?.parse::<Quantity>().unwrap_or_default()));
            let amount = amounts.into_iter().sum::<Option<Quantity>>().filter(|sum| !sum.is_zero())?;
            let count = (1..=online.len()).find(|count| Quantity::from(*count as u64) >= amount)?;
            let fits = match is_strict? {
                true => (unlisted.len()..=absent.len()).contains(&count),
                false => count <= pool.len() + in_transit.len(),
            };
            (!fits).then_some(Misfit::Amount(amount))
        };
        some(all - online)
            .map(Misfit::Offline)
            .or_else(by_name)
            .or_else(|| some(unlisted.clone()).filter(|_| is_strict == Some(false)).map(Misfit::Unlisted))
            .or_else(by_amount)
            .or_else(|| (pool.is_empty() && in_transit.is_empty()).then_some(Misfit::NoPool))
    }

    fn memory_failure(&self) -> Option<Failure> {
        self.value(Key::MemoryPolicy).filter(|policy| *policy == "Static")?;
        let amount = |key| self.value(key).and_then(|value| value.parse().ok()).unwrap_or_default();
        if let Some((reserved, eviction)) = self.memory_totals {
            let needed: Quantity =
                [amount(Key::KubeMemory), amount(Key::SystemMemory), eviction].into_iter().sum();
            if reserved != needed {
                let text = format!(
                    "reservedMemory adds up to {reserved}, and kubeReserved, systemReserved and evictionHard to \
                     {needed}; make them equal"
                );
                return Some(Failure::new(&[Key::ReservedMemory, Key::KubeMemory, Key::SystemMemory], text));
            }
        }
        let saved = self.kept(Key::MemoryPolicy).filter(|_| self.differs(Key::ReservedMemory))?;
        let cause = "its checkpoint has the earlier reservation";
        Some(self.checkpoint_failure(&[Key::ReservedMemory], Key::MemoryPolicy, saved, cause))
    }
}
