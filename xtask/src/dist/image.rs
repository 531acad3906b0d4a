//! The container image: one layer with the binary. `deploy/Containerfile` describes the same one.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tar::Builder;

use super::{Arch, VERSION};
use crate::archive::{add_file, add_folder, gzip};
use crate::shell::sha256;

const MAX_BYTES: usize = 15_000_000;
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Returns its descriptor, and its name in the archive.
fn add_blob(tar: &mut Builder<Vec<u8>>, kind: &str, content: &[u8]) -> Result<(Value, String)> {
    let digest = sha256(content);
    let name = format!("blobs/sha256/{digest}");
    add_file(tar, &name, 0o644, content)?;
    Ok((json!({"mediaType": kind, "digest": format!("sha256:{digest}"), "size": content.len()}), name))
}

/// An OCI layout. It also has the `manifest.json` that `docker load` needs before Docker 25.
pub fn archive(binary: &[u8], arch: Arch) -> Result<Vec<u8>> {
    let mut files = Builder::new(Vec::new());
    ["usr", "usr/bin"].into_iter().try_for_each(|folder| add_folder(&mut files, folder))?;
    add_file(&mut files, "usr/bin/allocguard", 0o755, binary)?;
    let files = files.into_inner()?;
    let config = json!({
        "architecture": arch.to_string(), "os": "linux",
        "config": {"Env": [PATH], "Entrypoint": ["/usr/bin/allocguard"], "Cmd": ["run"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&files))]},
    });

    let mut tar = Builder::new(Vec::new());
    let (layer, layer_name) =
        add_blob(&mut tar, "application/vnd.oci.image.layer.v1.tar+gzip", &gzip(&files)?)?;
    let (config, config_name) =
        add_blob(&mut tar, "application/vnd.oci.image.config.v1+json", config.to_string().as_bytes())?;
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
    let (mut manifest, _) = add_blob(&mut tar, MANIFEST, manifest.to_string().as_bytes())?;
    let name = format!("localhost/allocguard:{VERSION}");
    manifest["platform"] = json!({"architecture": arch.to_string(), "os": "linux"});
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": VERSION});
    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        ("manifest.json", json!([{"Config": config_name, "RepoTags": [name], "Layers": [layer_name]}])),
    ] {
        add_file(&mut tar, file, 0o644, content.to_string().as_bytes())?;
    }
    let archive = tar.into_inner()?;
    ensure!(
        archive.len() <= MAX_BYTES,
        "the image has {} bytes, and its limit is {MAX_BYTES}",
        archive.len()
    );
    Ok(archive)
}
