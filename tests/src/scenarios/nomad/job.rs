//! The image under Docker, and the system job.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Agent, Job, Nomad, dist, is_refused, sh, wait_until};

scenarios![
    the_system_job_guards_and_is_purged[UsualNomad, Packages],
    the_containerfile_gives_the_same_image[UsualNomad, Packages, Long]
];

/// Debian's `docker.io` has no client.
fn docker(path: &str, arguments: &str) -> String {
    sh(&format!(
        "curl -sS --fail-with-body --unix-socket /run/docker.sock {arguments} 'http://docker/{path}'"
    ))
}

fn send_archive(path: &str, file: &str) {
    let reply = docker(path, &format!("-H 'Content-Type: application/x-tar' --data-binary @{file}"));
    assert!(!reply.contains("errorDetail"), "{reply}");
}

fn load_image() {
    dist::unpack();
    send_archive("images/load", &dist::image());
}

fn run_job(file: &str, variables: &str) {
    let text = fs::read_to_string(format!("/opt/deploy/nomad/{file}")).unwrap();
    let mut job = Nomad::send(
        "PUT",
        "jobs/parse",
        &json!({"JobHCL": text, "Variables": variables, "Canonicalize": true}),
    );
    // The lab's Docker driver collects no logs.
    job["TaskGroups"][0]["Tasks"][0]["LogConfig"]["Disabled"] = json!(true);
    Nomad::send("PUT", "jobs", &json!({"Job": job}));
}

fn has_ended(job: &str) -> bool {
    let all = Nomad::get(&format!("job/{job}/allocations"));
    assert!(!all.to_string().contains(r#""ClientStatus":"failed""#), "{all}");
    all.as_array()
        .is_some_and(|all| !all.is_empty() && all.iter().all(|one| one["ClientStatus"] == "complete"))
}

fn the_system_job_guards_and_is_purged() {
    load_image();
    let policy = json!({"Name": "allocguard", "Rules": Nomad::LEAST_POLICY, "JobACL": {"Namespace": "default", "JobID": "allocguard"}});
    Nomad::send("PUT", "acl/policy/allocguard", &policy);
    let dpdk = Job::new("dpdk", "docker").cores(1).start();
    run_job("allocguard.nomad.hcl", r#"mode = "enforce""#);
    let agent = Agent::installed();
    agent.wait_until_armed();
    agent.expect_silence();
    agent.expect_refusal(|| is_refused(dpdk.cgroup.set_cpus("0-3")));
    agent.record(&[("workload.name", &dpdk.name), ("action", "refused")]);
    assert!(sh("/opt/allocguard/allocguard status").contains(&dpdk.name));

    agent.kill();
    Nomad::send("DELETE", "job/allocguard", &Value::Null);
    wait_until("the job to stop", || has_ended("allocguard"));
    assert!(dist::loaded_programs() > 0);
    run_job("purge.nomad.hcl", "");
    wait_until("the purge", || has_ended("allocguard-purge"));
    wait_until("the programs to go", || dist::loaded_programs() == 0);
    assert_eq!(dist::traces(), "");
}

fn the_containerfile_gives_the_same_image() {
    load_image();
    sh("tar -cf /tmp/context.tar -C /opt/deploy Containerfile -C /opt/dist allocguard-linux-amd64");
    send_archive("build?dockerfile=Containerfile&t=built&networkmode=none", "/tmp/context.tar");
    let [loaded, built] = [format!("localhost/allocguard:{}", dist::VERSION), "built".into()].map(|name| {
        let image: Value = docker(&format!("images/{name}/json"), "").parse().unwrap();
        let layer = image["GraphDriver"]["Data"]["UpperDir"].as_str().unwrap();
        let files = sh(&format!("cd {layer} && find . -printf '%p %m %U\\n' | sort && sha256sum usr/bin/*"));
        (["Env", "Entrypoint", "Cmd", "User"].map(|key| image["Config"][key].clone()), files)
    });
    assert_eq!(loaded, built);
}
