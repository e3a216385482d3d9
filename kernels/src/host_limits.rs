//! How much more of the host's memory this process can take.

use std::fs;
use std::path::Path;

/// The free bytes of the host, within the limits of the process's container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeHostMemory {
    /// What can be pinned.
    pub resident: usize,
    /// With the swap space.
    pub with_swap: usize,
}

impl FreeHostMemory {
    /// At this moment. `None` where Linux's files are missing.
    pub fn measure() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Option<Self> {
        let machine = fs::read_to_string(root.join("proc/meminfo")).ok()?;
        let available = 1024 * number_after(&machine, "MemAvailable:")?;
        let swap = 1024 * number_after(&machine, "SwapFree:").unwrap_or(0);
        let in_container = free_in_cgroups(root).unwrap_or(usize::MAX);
        Some(Self { resident: available.min(in_container), with_swap: (available + swap).min(in_container) })
    }
}

/// The least that any of the process's control groups, or their parents, has left. Cached files give way.
fn free_in_cgroups(root: &Path) -> Option<usize> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let mut least = None;
    for line in groups.lines() {
        let (mount, group, limit_file, used_key) = match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => ("sys/fs/cgroup", group, "memory.max", "anon"),
            ("memory", group) => ("sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "total_rss"),
            _ => continue,
        };
        for folder in Path::new(group).ancestors().map(|group| root.join(mount).join(group)) {
            let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
            let used = number_after(&read("memory.stat"), used_key).unwrap_or(0);
            let free = read(limit_file).trim().parse::<usize>().ok().map(|limit| limit.saturating_sub(used));
            least = free.into_iter().chain(least).min();
        }
    }
    least
}

fn number_after(text: &str, key: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_limit_counts_less_what_it_uses() {
        let free_with = |files: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            for (name, text) in [("proc/meminfo", "MemAvailable: 8 kB\nSwapFree: 2 kB\n")].iter().chain(files) {
                fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
                fs::write(root.path().join(name), text).unwrap();
            }
            FreeHostMemory::under(root.path()).map(|free| [free.resident, free.with_swap])
        };
        assert_eq!(free_with(&[]), Some([8192, 10_240]));
        let version_2 = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000\n"),
        ];
        assert_eq!(free_with(&version_2), Some([4000; 2]));
        let version_1 = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_rss 500\n"),
        ];
        assert_eq!(free_with(&version_1), Some([2500; 2]));
    }
}
