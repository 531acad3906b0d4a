//! A small real DRA driver, `dra.lab.test`, for the nodes in `/dev/lab`. Each has a CDI name in one spec, as with the
//! example driver.

use allocguard_tests::dra_plugin::{self, Driver};
use allocguard_tests::harness::write_cdi_devices;

const KIND: &str = "k8s.dra.lab.test/card";

struct Cards;

impl Driver for Cards {
    const NAME: &str = "dra.lab.test";
    const DEVICES: [&str; 2] = ["accel0", "accel1"];

    fn prepare(_claim_uid: &str, devices: &[&str]) -> Vec<String> {
        devices.iter().map(|name| format!("{KIND}={name}")).collect()
    }
}

fn main() {
    write_cdi_devices(KIND, &[("accel0", &["/dev/lab/accel0"]), ("accel1", &["/dev/lab/accel1"])]);
    dra_plugin::run::<Cards>();
}
