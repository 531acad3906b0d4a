//! The static CPU manager, the device manager and their runtime, in the steps between which anything else can happen.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allocguard_core::model::{
    CgroupId, CpuSet, DeviceKind, DeviceNumber, Holder, Time, Workload, WorkloadName,
};

use crate::Dice;
use crate::kernel::{Kernel, Writer};

pub const PERIOD: Duration = Duration::from_secs(10);
const LONGEST_CALL: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(3);

const ANSWER_TIME: Duration = Duration::from_secs(2);

pub fn kubelets_cpus() -> CpuSet {
    CpuSet::from_words([0b11_1111])
}

/// What PodResources says: the CPUs and the GPU of each live pod.
pub type Listing = BTreeMap<Holder, (Option<CpuSet>, Option<DeviceNumber>)>;

#[derive(Clone, Default)]
pub struct Files {
    pub cpus: State,
    pub modified: Time,
    pub saves: u64,
    pub failed_saves: u64,
    pub gpus: BTreeMap<Holder, DeviceNumber>,
    pub gpus_modified: Time,
}

enum Question {
    None,
    AskedAt(Time),
    /// `None` if the time ran out.
    Answered(Option<Listing>),
}

#[derive(Clone, Default, PartialEq)]
pub struct State {
    pub pool: CpuSet,
    pub entries: BTreeMap<Holder, CpuSet>,
}

enum Stage {
    Admitted,
    /// The runtime has the request, with these CPUs.
    Requested(CpuSet),
    Created(CgroupId, CpuSet),
    Running(CgroupId),
}

struct Pod {
    stage: Stage,
    last_sent: Option<CpuSet>,
}

pub struct Kubelet {
    pub memory: State,
    gpus: BTreeMap<Holder, DeviceNumber>,
    pub files: Files,
    question: Question,
    /// It answers no question, and does all else.
    pub is_hung: bool,
    /// It gives a new agent one answer however hung it is. Saves that failed before the agent came leave no other trace.
    pub owes_an_answer: bool,
    pub is_file_damaged: bool,
    pub disk_full: bool,
    /// The second save of an allocation or a release, which nothing else of the kubelet's can overtake.
    second_half: Option<State>,
    pods: BTreeMap<Holder, Pod>,
    admitted: u32,
    next_pass: Time,
    to_visit: Vec<Holder>,
    /// Writes that the runtime has yet to make, and when they were asked for.
    in_flight: VecDeque<(CgroupId, CpuSet, Writer, Time)>,
}

impl Kubelet {
    pub fn new() -> Self {
        let memory = State { pool: kubelets_cpus(), entries: BTreeMap::new() };
        Self {
            files: Files { cpus: memory.clone(), ..Files::default() },
            memory,
            gpus: BTreeMap::new(),
            question: Question::None,
            is_hung: false,
            owes_an_answer: false,
            is_file_damaged: false,
            disk_full: false,
            second_half: None,
            pods: BTreeMap::new(),
            admitted: 0,
            next_pass: Time::ZERO,
            to_visit: Vec::new(),
            in_flight: VecDeque::new(),
        }
    }

    fn save(&mut self, state: State, kernel: &mut Kernel) {
        kernel.note(format_args!(
            "kubelet has {} and {:?}, disk full: {}",
            state.pool,
            state.entries.values(),
            self.disk_full
        ));
        self.memory = state;
        kernel.touch_ledger();
        self.files.failed_saves += u64::from(self.disk_full);
        if !self.disk_full {
            (self.files.cpus, self.files.modified) = (self.memory.clone(), kernel.now);
            self.files.saves += 1;
        }
    }

    fn save_gpus(&mut self, kernel: &mut Kernel) {
        kernel.note(format_args!("kubelet has GPUs {:?}, disk full: {}", self.gpus, self.disk_full));
        kernel.touch_ledger();
        if !self.disk_full {
            (self.files.gpus, self.files.gpus_modified) = (self.gpus.clone(), kernel.now);
        }
    }

    /// The entries of ended pods go only when a GPU is next asked for.
    fn give_gpu(&mut self, holder: &Holder, kernel: &mut Kernel) {
        self.gpus.retain(|holder, _| self.pods.contains_key(holder));
        let mut all = (0..2).map(|minor| DeviceNumber { kind: DeviceKind::Char, major: 195, minor });
        if let Some(free) = all.find(|gpu| self.gpus.values().all(|taken| taken != gpu)) {
            self.gpus.insert(holder.clone(), free);
        }
        self.save_gpus(kernel);
    }

    /// Each running container that has a GPU.
    pub fn gpu_owners(&self) -> Vec<(CgroupId, DeviceNumber)> {
        let owner = |(holder, pod): (&Holder, &Pod)| match pod.stage {
            Stage::Running(cgroup) => Some((cgroup, *self.gpus.get(holder)?)),
            _ => None,
        };
        self.pods.iter().filter_map(owner).collect()
    }

    pub fn use_gpu(&self, dice: &mut Dice, kernel: &mut Kernel) {
        if let Some((cgroup, gpu)) = self.gpu_owners().get(dice.below(2)) {
            assert!(kernel.open(*cgroup, *gpu), "seed {}: {cgroup:?} was refused its own GPU", kernel.seed);
        }
    }

    fn finish_save(&mut self, kernel: &mut Kernel) -> bool {
        self.second_half.take().map(|state| self.save(state, kernel)).is_some()
    }

    pub fn free_disk(&mut self, kernel: &mut Kernel) {
        self.disk_full = false;
        if !self.finish_save(kernel) && self.files.cpus != self.memory {
            self.save(self.memory.clone(), kernel);
        }
        if self.files.gpus != self.gpus {
            self.save_gpus(kernel);
        }
    }

    /// Returns whether there was an entry of an ended pod.
    fn begin_release(&mut self, kernel: &mut Kernel) -> bool {
        let mut state = self.memory.clone();
        let Some((_, cpus)) =
            state.entries.extract_if(.., |holder, _| !self.pods.contains_key(holder)).next()
        else {
            return false;
        };
        self.second_half = Some(State { pool: &state.pool | &cpus, ..state.clone() });
        self.save(state, kernel);
        true
    }

    pub fn admit(&mut self, dice: &mut Dice, kernel: &mut Kernel) {
        if self.finish_save(kernel) || self.pods.len() == 5 || self.begin_release(kernel) {
            return;
        }
        self.admitted += 1;
        let holder = Holder::new(&format!("p{}", self.admitted), "main");
        let free = self.memory.pool.iter().skip(1).map(u64::from).take(dice.below(3));
        let cpus = CpuSet::from_members(free).unwrap();
        self.pods.insert(holder.clone(), Pod { stage: Stage::Admitted, last_sent: None });
        if dice.below(3) == 0 {
            self.give_gpu(&holder, kernel);
        }
        if !cpus.is_empty() {
            let mut state = State { pool: &self.memory.pool - &cpus, ..self.memory.clone() };
            self.save(state.clone(), kernel);
            state.entries.insert(holder, cpus);
            self.second_half = Some(state);
        }
    }

    fn pick(&self, dice: &mut Dice) -> Option<Holder> {
        self.pods.keys().nth(dice.below(self.pods.len().max(1))).cloned()
    }

    pub fn cpus_for(&self, holder: &Holder) -> &CpuSet {
        self.memory.entries.get(holder).unwrap_or(&self.memory.pool)
    }

    pub fn end_pod(&mut self, dice: &mut Dice, kernel: &mut Kernel) {
        let Some(holder) = self.pick(dice).filter(|_| !self.finish_save(kernel)) else { return };
        if let Some(Pod { stage: Stage::Created(cgroup, _) | Stage::Running(cgroup), .. }) =
            self.pods.remove(&holder)
        {
            kernel.remove(cgroup);
        }
    }

    pub fn advance_pod(&mut self, dice: &mut Dice, kernel: &mut Kernel) {
        if let Some(holder) = self.pick(dice).filter(|_| !self.finish_save(kernel)) {
            self.advance(&holder, kernel);
        }
    }

    fn advance(&mut self, holder: &Holder, kernel: &mut Kernel) {
        let wanted = self.cpus_for(holder).clone();
        let pod = self.pods.get_mut(holder).unwrap();
        pod.stage = match &pod.stage {
            Stage::Admitted => Stage::Requested(wanted),
            Stage::Requested(cpus) => {
                let (created_at, group) = (kernel.now, holder.group.to_string());
                let cgroup = kernel.create(|id| {
                    let (namespace, container) = (Some("n".to_owned()), Some("main".to_owned()));
                    let name = WorkloadName {
                        name: format!("c{}", id.0),
                        namespace,
                        pod: Some(group),
                        container,
                        ..Default::default()
                    };
                    Workload {
                        created_at,
                        initial_cpus: Some(cpus.clone()),
                        initial_devices: Vec::from_iter(self.gpus.get(holder).copied()),
                        ..Workload::new(holder.clone(), name)
                    }
                });
                kernel.write(cgroup, cpus, Writer::Systemd);
                Stage::Created(cgroup, cpus.clone())
            }
            Stage::Created(cgroup, cpus) => {
                kernel.write(*cgroup, cpus, Writer::Runtime);
                kernel.start(*cgroup, self.memory.entries.contains_key(holder));
                Stage::Running(*cgroup)
            }
            Stage::Running(_) => return,
        };
    }

    /// It forgets what it has sent, and so sends everything again.
    pub fn restart(&mut self, kernel: &mut Kernel) {
        if self.files.cpus == self.memory
            && self.files.gpus == self.gpus
            && self.second_half.is_none()
            && self.in_flight.is_empty()
        {
            kernel.touch_ledger();
            self.pods.values_mut().for_each(|pod| pod.last_sent = None);
        }
    }

    /// A runtime starts a container within seconds of making its cgroup.
    pub fn start_overdue(&mut self, kernel: &mut Kernel) {
        let is_overdue = |pod: &Pod| matches!(pod.stage, Stage::Created(id, _) if kernel.cgroups[&id].workload.created_at + LONGEST_DELAY < kernel.now);
        let overdue: Vec<_> =
            self.pods.iter().filter(|(_, pod)| is_overdue(pod)).map(|(holder, _)| holder.clone()).collect();
        overdue.iter().for_each(|holder| self.advance(holder, kernel));
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        self.in_flight.front().is_some_and(|(.., asked)| *asked + LONGEST_CALL < now)
            || self.next_pass + LONGEST_DELAY < now
    }

    /// One step of the reconcile loop, which never reads a cgroup.
    pub fn reconcile(&mut self, kernel: &mut Kernel) {
        if let Some((cgroup, cpus, writer, _)) = self.in_flight.pop_front() {
            kernel.write(cgroup, &cpus, writer);
        } else if let Some(holder) = self.to_visit.pop() {
            let wanted = self.cpus_for(&holder).clone();
            if let Some(Pod { stage: Stage::Running(cgroup), last_sent }) = self.pods.get_mut(&holder)
                && last_sent.replace(wanted.clone()).as_ref() != Some(&wanted)
            {
                self.in_flight.extend(
                    [Writer::Systemd, Writer::Runtime]
                        .map(|writer| (*cgroup, wanted.clone(), writer, kernel.now)),
                );
            }
            if self.to_visit.is_empty() {
                self.next_pass = kernel.now + PERIOD;
            }
        } else if self.next_pass <= kernel.now && !self.finish_save(kernel) && !self.begin_release(kernel) {
            self.to_visit = self.pods.keys().cloned().collect();
            if self.to_visit.is_empty() {
                self.next_pass = kernel.now + PERIOD;
            }
        }
    }

    pub fn finish_work(&mut self, kernel: &mut Kernel) {
        self.finish_save(kernel);
        for holder in self.pods.keys().cloned().collect::<Vec<_>>() {
            (0..3).for_each(|_| self.advance(&holder, kernel));
        }
        while self.next_pass <= kernel.now || !self.in_flight.is_empty() {
            self.reconcile(kernel);
        }
    }

    pub fn ask(&mut self, now: Time) {
        self.question = Question::AskedAt(now);
    }

    pub fn is_asked(&self) -> bool {
        matches!(self.question, Question::AskedAt(_))
    }

    pub fn answer(&mut self) {
        if self.is_asked() && (!self.is_hung || self.owes_an_answer) {
            let listed = |holder: &Holder| {
                (holder.clone(), (self.memory.entries.get(holder).cloned(), self.gpus.get(holder).copied()))
            };
            self.question = Question::Answered(Some(self.pods.keys().map(listed).collect()));
        }
    }

    pub fn time_out(&mut self, now: Time) {
        if matches!(self.question, Question::AskedAt(at) if at + ANSWER_TIME <= now) {
            match self.owes_an_answer {
                true => self.answer(),
                false => self.question = Question::Answered(None),
            }
        }
    }

    pub fn has_answered(&self) -> bool {
        matches!(self.question, Question::Answered(_))
    }

    pub fn take_answer(&mut self) -> Option<Listing> {
        let Question::Answered(answer) = &mut self.question else { return None };
        let answer = answer.take();
        self.question = Question::None;
        answer
    }

    /// Where each running container belongs.
    pub fn placements(&self) -> Vec<(CgroupId, CpuSet)> {
        let running = |(holder, pod): (&Holder, &Pod)| match pod.stage {
            Stage::Running(cgroup) => Some((cgroup, self.cpus_for(holder).clone())),
            _ => None,
        };
        self.pods.iter().filter_map(running).collect()
    }
}
