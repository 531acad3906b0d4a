//! Slurm, with three cores for jobs, one specialised core, and two terminals as GPUs.

use std::fs;

use crate::harness::{Agent, Cgroup, Engine, Host, Node, SlurmJob, check, dist, is_refused, sh, wait_until};

scenarios![
    a_jobs_faults_are_found_repaired_and_refused[Host],
    jobs_and_restarts_are_silent[Host, Long],
    a_hung_controller_is_a_finding_and_delays_no_other[Host, Long],
    the_deb_guards_a_slurm_node_across_a_reboot[Host, Packages, Long],
];

const GPUS: [&str; 2] = ["/dev/tty20", "/dev/tty21"];

fn opens(job: &SlurmJob, path: &str) -> bool {
    job.run(&format!("dd if={path} count=0"))
}

fn wait_until_owner(job: &SlurmJob) {
    let row = format!("{} {cpus} {cpus}", job.name(), cpus = job.cgroup.cpus());
    wait_until("the job to be known", || Host::says(&format!("explain job {}", job.id)).contains(&row));
}

fn a_jobs_faults_are_found_repaired_and_refused() {
    // So that a job can reach the other GPU.
    sh("sed -i /ConstrainDevices/d /etc/slurm/cgroup.conf");
    Host::start("slurm");
    let (owner, other) = (SlurmJob::start("--gres gpu:1"), SlurmJob::start(""));
    let (own, others) = (owner.cgroup.cpus(), other.cgroup.cpus());
    let cgroups = || sh("find /sys/fs/cgroup/system.slice/*slurmstepd.scope -type d");
    let (before, agent) = (cgroups(), Agent::start(""));
    wait_until_owner(&owner);
    // A plain `slurmd -G` would have made one.
    assert_eq!(cgroups(), before);
    assert!(Host::says("doctor").contains("ok slurm jobs' cores"));
    assert!(opens(&owner, GPUS[0]));
    agent.expect_silence();
    other.cgroup.set_cpus("1-3").unwrap();
    let finding = agent.finding("cpu-double-pin", &other.name());
    finding.expect(&[
        ("other.name", &owner.name()),
        ("other.job", &owner.id),
        ("expected", &others),
        ("actor.name", "scenarios"),
    ]);
    assert!(
        check("")
            .1
            .iter()
            .any(|one| one.matches(&[("rule", "cpu-double-pin"), ("workload.name", &other.name())]))
    );
    assert!(opens(&other, GPUS[0]));
    agent.finding("device-foreign", &other.name()).expect(&[("other.name", &owner.name())]);
    agent.stop();

    let agent = Agent::start("--mode repair");
    agent.record(&[("rule", "cpu-double-pin"), ("action", "repaired")]);
    assert_eq!(other.cgroup.effective_cpus(), others);
    let daemon = Cgroup::existing("/system.slice/slurmd.service");
    daemon.set_cpus(&own).unwrap();
    agent.finding("cpu-double-pin", "slurm/slurmd").expect(&[("action", "repaired")]);
    assert_eq!(daemon.affinity(), "0");
    agent.stop();

    // Jobs run on without their daemon.
    sh("systemctl stop slurmd");
    let agent = Agent::start("--mode enforce");
    wait_until_owner(&owner);
    agent.expect_refusal(|| is_refused(owner.cgroup.set_cpus("0")));
    sh("systemctl start slurmd");

    // A job cannot claim anything by its name, and the others stay guarded.
    let forger = SlurmJob::start("--job-name \"$(printf 'a\\n Nodes=lab CPU_IDs=0-3')\"");
    let finding = agent.record(&[("rule", "ledger-unusable")]);
    assert!(finding.text("message").contains(&format!("job {}", forger.id)));
    agent.expect_refusal(|| is_refused(other.cgroup.set_cpus("0-3")));
    sh(&format!("rm {}", GPUS[0]));
    agent.finding("device-missing", &owner.name());
}

fn jobs_and_restarts_are_silent() {
    let agent = Agent::start("--mode enforce");
    Host::start("slurm");
    let sharers = [0, 1].map(|_| SlurmJob::start("--partition together --cpus-per-task 3"));
    assert_eq!(sharers.each_ref().map(|job| job.cgroup.cpus()), ["1-3", "1-3"]);
    assert_eq!(check("").0, 0);
    sharers.into_iter().for_each(SlurmJob::cancel);

    let job = SlurmJob::start("--gres gpu:1 --ntasks 2");
    assert_eq!(GPUS.map(|gpu| opens(&job, gpu)), [true, false]);
    assert!(job.run("srun --ntasks 1 --exact true && srun --overlap true"));
    // These follow each other on one core and one GPU.
    sh("sbatch --wait --chdir /tmp --array 1-3 --gres gpu:1 --wrap 'dd if=/dev/tty21 count=0 && sleep 3'");
    sh(&format!("scontrol update JobId={0} TimeLimit=90 JobName=new && scontrol suspend {0}", job.id));
    let meanwhile = SlurmJob::start("--cpus-per-task 3");
    assert_eq!(check("").0, 0);
    meanwhile.cancel();
    sh(&format!("scontrol resume {}", job.id));
    sh(
        "systemctl restart slurmctld && systemctl restart slurmd && scontrol reconfigure && systemctl daemon-reload",
    );
    sh("srun true");
    assert!(opens(&job, GPUS[0]));
    Host::expect_silence_until_a_repair(&agent, &job.cgroup, "slurmstepd");
}

fn a_hung_controller_is_a_finding_and_delays_no_other() {
    Host::start("slurm");
    let (job, web) = (SlurmJob::start(""), Engine::PODMAN.run("web", "--cpuset-cpus 0"));
    let right = job.cgroup.cpus();
    sh("pkill -STOP slurmctld");
    let agent = Agent::start("--mode enforce");
    agent.expect_refusal(|| is_refused(web.set_cpus("3")));
    // Nothing is known of the job, so nothing is done to it.
    job.cgroup.set_cpus("3").unwrap();
    let finding = agent.record(&[("rule", "ledger-unusable"), ("state", "open")]);
    assert!(finding.text("message").contains("Slurm's record of this node"));
    assert_ne!(check("").0, 0);
    assert!(Host::says("doctor").contains("MISSING slurm"));
    assert_eq!(job.cgroup.cpus(), "3");
    sh("pkill -CONT slurmctld");
    agent.resolution(&finding);
    job.cgroup.wait_for_cpus(&right);
}

fn the_deb_guards_a_slurm_node_across_a_reboot() {
    if Node::reboots() == 0 {
        Host::start("slurm");
        dist::unpack();
        sh("rm /usr/local/bin/allocguard && dpkg --install /opt/dist/allocguard_*_amd64.deb");
        let (agent, job) = (Agent::installed(), SlurmJob::start("--no-requeue"));
        wait_until_owner(&job);
        let right = job.cgroup.cpus();
        job.cgroup.set_cpus("3").unwrap();
        let finding = agent.finding("cpu-drift", &job.name());
        sh("sed -i '/^mode/s/audit/enforce/' /etc/allocguard/config.toml && systemctl reload allocguard");
        job.cgroup.wait_for_cpus(&right);
        agent.resolution(&finding);
        fs::remove_file(format!("/tmp/job-{}", job.id)).unwrap();
        sh("systemctl enable munge slurmctld slurmd && systemctl restart slurmctld && sync");
        return Node::reboot();
    }
    Agent::forget_earlier_runs();
    let agent = Agent::installed();
    let earlier = agent.rules_fired();
    // The finding was repeated at the reload.
    assert_eq!(earlier, ["cpu-drift"; 2]);
    let job = SlurmJob::start("");
    wait_until_owner(&job);
    assert_eq!(agent.rules_fired(), earlier);
    agent.expect_refusal(|| is_refused(job.cgroup.set_cpus("0")));
}
