//! Changing this process's environment, which C code reads without a lock.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs, ptr};

use parking_lot::Mutex;

unsafe extern "C" {
    /// `NAME=value` strings, and then a null.
    static mut environ: *mut *mut c_char;
}

/// Sets variables while other threads may be reading the environment.
///
/// `setenv` can free the list under such a reader. POSIX also lets a program point `environ` to a list of its own. So
/// this makes a changed copy, and frees neither list: a reader sees all of the old one, or all of the new.
pub(crate) fn set_variables(variables: &[(&str, String)]) {
    static CHANGING: Mutex<()> = Mutex::new(());
    let _changing = CHANGING.lock();
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let is_replaced = |entry: &CStr| {
        let name = entry.to_bytes().split(|&byte| byte == b'=').next();
        variables.iter().any(|(new, _)| name == Some(new.as_bytes()))
    };

    let mut list = Vec::new();
    let mut next = current.load(Ordering::Acquire);
    // SAFETY: it reads what `getenv` reads, up to the null. No thread may call `setenv` while there are others.
    unsafe {
        while !next.is_null() && !(*next).is_null() {
            if !is_replaced(CStr::from_ptr(*next)) {
                list.push(*next);
            }
            next = next.add(1);
        }
    }
    for (name, value) in variables {
        list.push(CString::new(format!("{name}={value}")).expect("no setting holds a NUL").into_raw());
    }
    list.push(ptr::null_mut());
    current.store(list.leak().as_mut_ptr(), Ordering::Release);
}

/// Sets an environment variable if the process has no other thread, and says whether it has done so.
pub fn set_variable_before_threads(name: &str, value: impl AsRef<OsStr>) -> bool {
    let is_alone = fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    if is_alone {
        // SAFETY: no other thread exists to read the environment, and only this one could start one.
        unsafe { env::set_var(name, value) };
    }
    is_alone
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_set_beside_other_threads_and_the_rest_stay() {
        const NAME: &str = "FLATSHARD_TEST_SET";
        let before = Vec::from_iter(env::vars_os());
        for value in ["first", "second"] {
            std::thread::spawn(move || set_variables(&[(NAME, value.into())])).join().unwrap();
            assert_eq!(env::var(NAME).unwrap(), value);
        }
        assert_eq!(Vec::from_iter(env::vars_os()), [before, vec![(NAME.into(), "second".into())]].concat());
    }

    #[test]
    fn the_environment_stays_as_it_is_once_there_are_threads() {
        let was_set = std::thread::spawn(|| set_variable_before_threads("FLATSHARD_TEST_UNSET", "1")).join().unwrap();
        assert!(!was_set && env::var_os("FLATSHARD_TEST_UNSET").is_none());
    }
}
