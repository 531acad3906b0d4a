//! Names that come from outside. Each kind has a type, so that one cannot be passed for another.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl<T: Into<Arc<str>>> From<T> for $name {
            fn from(text: T) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                Path::new(&*self.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name! {
    /// A pod's UID, an allocation's id, or the name of an entry in a ledger file.
    GroupId
}

name! {
    /// The name of a container or a task within its group.
    MemberName
}

name! {
    /// What an authority calls a kind of device, such as `nvidia.com/gpu`.
    ResourceName
}

name! {
    /// A cgroup's path from the root of its hierarchy, wherever that is mounted.
    CgroupPath
}

name! {
    /// A file's path as the host sees it.
    HostPath
}

name! {
    /// A file's path as a container sees it.
    ContainerPath
}
