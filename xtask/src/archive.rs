//! Tar archives that depend on nothing but their content.

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1);
    header
}

pub fn add_file(tar: &mut Builder<impl Write>, name: &str, mode: u32, content: &[u8]) -> Result<()> {
    Ok(tar.append_data(&mut header(EntryType::Regular, mode, content.len()), name, content)?)
}

pub fn add_folder(tar: &mut Builder<impl Write>, name: &str) -> Result<()> {
    Ok(tar.append_data(&mut header(EntryType::Directory, 0o755, 0), name, std::io::empty())?)
}

pub fn add_link(tar: &mut Builder<impl Write>, name: &str, target: &str) -> Result<()> {
    Ok(tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), name, target)?)
}

pub fn gzip(content: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content)?;
    Ok(encoder.finish()?)
}
