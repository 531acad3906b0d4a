//! Everything but the agent, and the dice that choose what happens next.

use std::time::Duration;

use allocguard_core::model::CpuSet;

use crate::Dice;
use crate::agent::Disk;
use crate::kernel::Kernel;
use crate::kubelet::Kubelet;
use crate::nomad::Nomad;

pub const CPUS: u32 = 8;

pub fn online_cpus() -> CpuSet {
    CpuSet::from_words([(1 << CPUS) - 1])
}

pub struct World {
    pub dice: Dice,
    pub kernel: Kernel,
    pub kubelet: Kubelet,
    pub nomad: Nomad,
    pub disk: Disk,
    /// How many more random steps are to come. After them, things only settle.
    pub busy_steps: u32,
    /// The agent has been killed, so the rest of its round has no effect.
    pub is_agent_dead: bool,
}

impl World {
    pub fn pass(&mut self, time: Duration) {
        self.kernel.now += time;
        self.kubelet.start_overdue(&mut self.kernel);
        // The kubelet may be late, but not by a whole period, and a call that it has begun ends soon.
        while self.kubelet.is_overdue(self.kernel.now) {
            self.kubelet.reconcile(&mut self.kernel);
        }
        self.kubelet.time_out(self.kernel.now);
    }

    /// Lets other things happen between two of the agent's system calls. Now and then it stalls there, or is killed.
    pub fn interleave(&mut self) {
        self.pass(Duration::from_micros(100));
        if self.busy_steps == 0 {
            return;
        }
        let steps = match self.dice.below(200) {
            0 => return self.is_agent_dead = true,
            1 => self.dice.below(60),
            2..50 => 1 + self.dice.below(3),
            _ => 0,
        };
        (0..steps).for_each(|_| self.random_step());
    }

    pub fn random_step(&mut self) {
        let Self { dice, kernel, kubelet, nomad, busy_steps: 1.., .. } = self else { return };
        match dice.below(80) {
            0..6 => kubelet.admit(dice, kernel),
            6..9 => kubelet.end_pod(dice, kernel),
            9..27 => kubelet.advance_pod(dice, kernel),
            27..40 => kubelet.reconcile(kernel),
            40..42 => kernel.reload_systemd(),
            42 => kubelet.restart(kernel),
            43 if dice.below(4) == 0 => kubelet.disk_full ^= true,
            44 if dice.below(4) == 0 => kubelet.is_hung ^= true,
            45 if dice.below(4) == 0 => kernel.fails_next_update = true,
            46..50 => kubelet.use_gpu(dice, kernel),
            50..54 if kernel.traits.has_nomad => nomad.step(dice, kernel),
            54..57 => nomad.answer(kernel.now),
            57 if dice.below(4) == 0 => nomad.is_api_down ^= true,
            58..66 => {
                let time = Duration::from_millis(dice.below(4000) as u64);
                self.pass(time);
            }
            _ => kubelet.answer(),
        }
        self.busy_steps -= 1;
        self.pass(Duration::from_millis(1));
    }

    /// Everyone does at once what is due.
    pub fn settle(&mut self) {
        self.kubelet.finish_work(&mut self.kernel);
        self.kubelet.answer();
        self.nomad.start_tasks(&mut self.kernel);
        self.nomad.answer(self.kernel.now);
    }
}
