//! The servers and clients that tests run on this machine, and not in a guest.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};

/// Killed when it is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn tool(name: &str) -> Command {
    let folder = std::env::var_os("ALLOCGUARD_TEST_TOOLS")
        .expect("run these with `cargo xtask test`, which fetches their tools");
    Command::new(Path::new(&folder).join(name))
}

/// Each test has an address of its own on loopback, so no other takes the port.
pub fn free_address(host: &str) -> String {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}
