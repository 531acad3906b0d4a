//! The kubelet's files, its running values and its checkpoints must agree.

use crate::model::{Config, CpuSet, Fault, Key, Quantity, Rule, SavedPolicy, Setting, Severity, has_option};

const CPU_AMOUNTS: [Key; 2] = [Key::KubeCpu, Key::SystemCpu];
const STRICT: &str = "strict-cpu-reservation";

/// Why the next kubelet will not start, and how to avoid that.
struct Failure {
    /// The settings that can be behind it.
    keys: Vec<Key>,
    text: String,
}

fn shown(value: &str) -> &str {
    if value.is_empty() { "unset" } else { value }
}

fn remove(checkpoint: &SavedPolicy) -> String {
    format!("drain the node, stop the kubelet and delete {} first", checkpoint.file)
}

pub fn drift(config: &Config, online: &CpuSet) -> Vec<Fault> {
    if let Some(bad) = &config.unreadable {
        let message = format!(
            "{} cannot be read, so the kubelet's next restart will fail: {}; correct the file.",
            bad.file, bad.cause
        );
        let fault = Fault::new(Rule::ConfigDrift, message).with_severity(Severity::Critical);
        return vec![fault.by(bad.writer.as_ref()).about(format!("{} {}", bad.file, bad.cause))];
    }
    let failures = config.failures(online);
    let fault = |(key, setting): (&Key, &Setting)| {
        let is_behind = |failure: &&Failure| match failure.keys.iter().any(|key| config.differs(*key)) {
            true => failure.keys.contains(key) && config.differs(*key),
            false => failure.keys.first() == Some(key),
        };
        let failure = failures.iter().find(is_behind);
        (failure.is_some() || config.differs(*key)).then(|| config.describe(*key, setting, failure))
    };
    config.on_disk.iter().filter_map(fault).collect()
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
            Some(failure) => format!("; the next restart will fail, since {}.", failure.text),
            None if key == Key::CgroupDriver => {
                "; revert the edit, or drain the node and restart the kubelet and the runtime on one driver."
                    .to_owned()
            }
            None => "; restart the kubelet, or revert the edit.".to_owned(),
        };
        let fault = Fault::new(Rule::ConfigDrift, message)
            .by(writer.as_ref())
            .about(format!("{key:?} {value} {in_force:?} {}", failure.is_some()))
            .with_severity(if failure.is_some() { Severity::Critical } else { Severity::Warning });
        Fault { expected: in_force.map(str::to_owned), observed: Some(shown(value).to_owned()), ..fault }
    }

    /// The likeliest cause comes first.
    fn failures(&self, online: &CpuSet) -> Vec<Failure> {
        let flaws = self
            .on_disk
            .iter()
            .filter(|_| self.is_untried)
            .filter_map(|(key, setting)| Some(Failure { keys: vec![*key], text: setting.flaw.clone()? }));
        let policies = [Key::CpuPolicy, Key::MemoryPolicy].into_iter().filter_map(|key| {
            let saved =
                self.kept(key).filter(|saved| self.value(key).is_some_and(|new| new != saved.policy))?;
            let text = format!("its checkpoint has the policy {}; {}", saved.policy, remove(saved));
            Some(Failure { keys: vec![key], text })
        });
        let mut failures: Vec<_> = flaws.chain(policies).collect();
        if self.is_untried {
            failures.extend([self.cpu_failure(online), self.memory_failure()].into_iter().flatten());
        }
        failures
    }

    fn cpu_failure(&self, online: &CpuSet) -> Option<Failure> {
        let (options, reserved) =
            (self.value(Key::CpuOptions)?, self.value(Key::ReservedCpus)?.parse::<CpuSet>().ok()?);
        let fails = |keys: &[Key], text: String| Some(Failure { keys: keys.into(), text });
        if !online.is_empty() && !reserved.is_subset(online) {
            return fails(
                &[Key::ReservedCpus],
                format!("only CPUs {online} are online; reserve some of those"),
            );
        }
        if self.value(Key::CpuPolicy)? != "static" {
            let text = "the policy none takes no options; remove them".to_owned();
            return fails(&[Key::CpuOptions, Key::CpuPolicy], text).filter(|_| !options.is_empty());
        }
        if reserved.is_empty() && CPU_AMOUNTS.iter().all(|key| self.value(*key) == Some("")) {
            let keys = [Key::ReservedCpus, Key::KubeCpu, Key::SystemCpu, Key::CpuPolicy];
            return fails(&keys, "the static policy needs reserved CPUs; set reservedSystemCPUs".to_owned());
        }
        let ((pool, all), saved) = (self.saved_cpus.as_ref()?, self.kept(Key::CpuPolicy)?);
        let is_strict = has_option(options, STRICT);
        let fits = match reserved.is_empty() {
            // Which CPUs an amount stands for is the kubelet's choice.
            true => is_strict != (all == online),
            false if is_strict => *all == online - &reserved,
            false => all == online && reserved.is_subset(pool),
        };
        let keys = [Key::ReservedCpus, Key::CpuOptions];
        let text = format!(
            "the shared pool {pool} in its checkpoint does not fit the reservation; {}",
            remove(saved)
        );
        fails(&keys, text).filter(|_| !fits && keys.iter().any(|key| self.differs(*key)))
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
                return Some(Failure {
                    keys: vec![Key::ReservedMemory, Key::KubeMemory, Key::SystemMemory],
                    text,
                });
            }
        }
        let saved = self.kept(Key::MemoryPolicy).filter(|_| self.differs(Key::ReservedMemory))?;
        let text = format!("its checkpoint has the earlier reservation; {}", remove(saved));
        Some(Failure { keys: vec![Key::ReservedMemory], text })
    }
}
