//! Who edits the kubelet's configuration.
//!
//! The agent puts a dnotify mark on each folder concerned, and the kernel then calls the hooked function in the
//! writer's own task. Next to nothing else uses dnotify, so no other file's writes pay for this.

use allocguard_abi::event::kind;
use allocguard_abi::policy::FileKey;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{fentry, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::FEntryContext;

use crate::events;
use crate::kernel::{Address, layout};

/// An empty name stands for every file in the folder.
#[map]
static CONFIG_FILES: HashMap<FileKey, u32> = HashMap::with_max_entries(256, BPF_F_NO_PREALLOC);

#[fentry(function = "dnotify_handle_event")]
fn config_written(context: FEntryContext) -> i32 {
    let folder = Address(context.arg(3)).u64(layout!(inode_ino));
    let name = Address(context.arg(4)).follow(layout!(qstr_name));
    let mut key = FileKey { directory_inode: folder, name: [0; 48] };
    let is_any_watched = CONFIG_FILES.get_ptr(key).is_some();
    name.copy_string(&mut key.name);
    if is_any_watched || CONFIG_FILES.get_ptr(key).is_some() {
        events::send(kind::CONFIG_WRITTEN, 0, folder, |event| {
            name.copy_string(&mut event.text);
        });
    }
    0
}
