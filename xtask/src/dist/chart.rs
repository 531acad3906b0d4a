//! The Helm chart, and the plain manifests that are made from it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::VERSION;
use crate::packages::conda;
use crate::shell::{Run, step, workspace};

const CHART: &str = "deploy/helm/allocguard";
const HEADING: &str =
    "# Made from deploy/helm/allocguard by `cargo xtask manifests`. Change the chart, and not this file.\n";
/// Each file, and the arguments that render it.
const MANIFESTS: [(&str, &str); 2] = [
    ("deploy/kubernetes/allocguard.yaml", "--no-hooks --set namespace.create=true"),
    ("deploy/kubernetes/uninstall.yaml", "--show-only templates/uninstall.yaml"),
];
const ALL_OPTIONS: &str = "privileged=false,namespace.create=true,secrets={a},image.pullSecrets={b},env.A=1,\
    metrics.podMonitor.enabled=true,metrics.alerts.enabled=true,metrics.dashboard.enabled=true,\
    pools[0].name=a,pools[0].label=b,pools[0].values={c},pools[0].mode=enforce,pools[0].image.tag=next,\
    pools[0].resources.limits.memory=1Gi,pools[0].tolerations[0].key=d,taint.enabled=true,\
    access.viewers[0].kind=Group,access.viewers[0].name=e,access.operators[0].kind=User,access.operators[0].name=f";
/// Each of these must be refused.
const WRONG_VALUES: [&str; 9] = [
    "mode=null",
    "taint.share=0",
    "taint.enabled=true,reportToCluster=false",
    "pools[0].name=a,pools[0].label=b,pools[0].values={c},pools[0].resources.requests.cpu=1",
    "mode=enforse",
    "mod=enforce",
    "config.mode=enforce",
    "resources.requests.cpu=1",
    "pools[0].name=default,pools[0].label=b,pools[0].values={c}",
];
/// Values, a text, and whether the manifests must then have it. A null is how `--reuse-values` leaves a new key.
const RENDERINGS: [(&str, &str, bool); 5] = [
    ("resources=null", "memory: 256Mi", false),
    ("tolerations=null", "key: allocguard/broken", true),
    ("taint.enabled=true,taint.after=null,minReadySeconds=null", "taint_after: 5m", true),
    ("pools[0].name=a,pools[0].label=b,pools[0].values={c},pools[0].image.tag=next", "allocguard:next", true),
    (
        "pools[0].name=a,pools[0].label=b,pools[0].values={c},pools[0].resources.limits.cpu=null",
        "cpu: null",
        false,
    ),
];
/// These name the image or the chart.
const WITH_VERSION: [&str; 5] = [
    "deploy/helm/allocguard/Chart.yaml",
    "deploy/Containerfile",
    "deploy/nomad/allocguard.nomad.hcl",
    "deploy/nomad/purge.nomad.hcl",
    "deploy/openshift/allocguard.bu",
];

fn helm(arguments: &str) -> Result<Command> {
    let mut helm = Command::new(conda::HELM.unpacked()?.join("bin/helm"));
    helm.current_dir(workspace()).args(arguments.split(' '));
    Ok(helm)
}

fn template(arguments: &str) -> Result<Command> {
    let version = conda::KUBELET_NEW.version;
    helm(&format!("template allocguard {CHART} --namespace allocguard --kube-version {version} {arguments}"))
}

fn render(arguments: &str) -> Result<String> {
    Ok(HEADING.to_owned() + &template(arguments)?.read_text()?)
}

pub fn package(folder: &Path) -> Result<()> {
    helm(&format!("package {CHART} --destination"))?.arg(folder).read().map(drop)
}

pub fn write_manifests() -> Result<()> {
    MANIFESTS
        .iter()
        .try_for_each(|(file, arguments)| Ok(fs::write(workspace().join(file), render(arguments)?)?))
}

pub fn check() -> Result<()> {
    step("The chart and the manifests");
    helm(&format!("lint --strict --quiet {CHART}"))?.run()?;
    for preset in fs::read_dir(workspace().join(CHART).join("presets"))? {
        let preset = preset?.file_name().to_string_lossy().replace(".yaml", "");
        helm(&format!("lint --strict --quiet {CHART} --set preset={preset},{ALL_OPTIONS}"))?.run()?;
    }
    for wrong in WRONG_VALUES {
        ensure!(
            !template(&format!("--set {wrong}"))?.output()?.status.success(),
            "the chart accepts {wrong}"
        );
    }
    for (values, text, is_wanted) in RENDERINGS {
        let has_it = render(&format!("--set {values}"))?.contains(text);
        ensure!(has_it == is_wanted, "the chart is wrong about {text:?} with {values}");
    }
    for (file, arguments) in MANIFESTS {
        let is_current = fs::read_to_string(workspace().join(file))? == render(arguments)?;
        ensure!(is_current, "{file} is out of date; run `cargo xtask manifests`");
    }
    for file in WITH_VERSION {
        ensure!(
            fs::read_to_string(workspace().join(file))?.contains(VERSION),
            "{file} lacks the version {VERSION}"
        );
    }
    Ok(())
}
