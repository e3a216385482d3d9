//! Compiling CUDA C++ at run time. It needs no GPU.

use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::Program;
use super::driver::Handle;
use super::libraries::Library;
use crate::{Error, ErrorKind, Result};

crate::library_functions! {
    #[checked_against(cudarc::nvrtc::sys)]
    struct Nvrtc {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Handle, Handle) -> c_int;
        fn nvrtcDestroyProgram(*mut Handle) -> c_int;
        fn nvrtcCompileProgram(Handle, c_int, *const *const c_char) -> c_int;
        fn nvrtcGetProgramLogSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Handle, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Handle, *mut u8) -> c_int;
    }
}

/// NVRTC's major and minor version.
pub(crate) fn version() -> Result<(c_int, c_int)> {
    let nvrtc = Nvrtc::loaded_from(Library::Nvrtc)?;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the pointers are to live integers, which is the call's one way to fail.
    unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
    Ok((major, minor))
}

static BEGUN: AtomicU64 = AtomicU64::new(0);
static FINISHED: AtomicU64 = AtomicU64::new(0);

/// The kernels that this process has compiled, so that other ranks do not take that time for a stall.
#[derive(Clone, Copy, Debug)]
pub struct Compilations {
    /// Those that are under way included.
    pub begun: u64,
    /// With or without success.
    pub finished: u64,
}

/// The counts so far.
pub fn compilations() -> Compilations {
    Compilations { finished: FINISHED.load(Ordering::SeqCst), begun: BEGUN.load(Ordering::SeqCst) }
}

/// The architecture to compile for. Machine code also runs on the later GPUs of its major version, such as sm_100's on
/// sm_103, so NVRTC need not know the GPU itself.
pub(crate) fn target(architecture: u32) -> Result<u32> {
    let nvrtc = Nvrtc::loaded_from(Library::Nvrtc)?;
    let mut count = 0;
    // SAFETY: the pointers are to a live integer, and to as many as NVRTC has said that it writes.
    let known = unsafe {
        (nvrtc.nvrtcGetNumSupportedArchs)(&mut count);
        let mut known = vec![0; count as usize];
        (nvrtc.nvrtcGetSupportedArchs)(known.as_mut_ptr());
        known
    };
    let runs_there = |known: &u32| known / 10 == architecture / 10 && *known <= architecture;
    let best = known.into_iter().map(|known| known as u32).filter(runs_there).max();
    best.ok_or_else(|| too_old(format_args!("does not know this GPU, which is sm_{architecture}")))
}

fn too_old(problem: impl std::fmt::Display) -> Error {
    let (major, minor) = version().unwrap_or_default();
    let wheel = if major == 12 { "nvidia-cuda-nvrtc-cu12".into() } else { format!("'nvidia-cuda-nvrtc=={major}.*'") };
    let remedy = format!("run `pip install -U {wheel}`; `flatshard doctor` shows which copy is loaded");
    Error::new(ErrorKind::Device, format_args!("NVRTC {major}.{minor} {problem}; {remedy}"))
}

/// The whole text and the options that NVRTC is given.
pub(super) fn inputs(program: &Program, architecture: u32) -> (String, Vec<String>) {
    let target = format!("--gpu-architecture=sm_{architecture}{}", if program.hopper_only { "a" } else { "" });
    let mut options = vec![target, "--std=c++17".into(), "--device-as-default-execution-space".into()];
    let mut defines = String::new();
    for option in &program.options {
        match option.strip_prefix("-D") {
            // As options, defines would also reach NVRTC's built-in header, whose templates use names such as `T`.
            Some(define) => defines += &format!("#define {}\n", define.replacen('=', " ", 1)),
            None => options.push(option.clone()),
        }
    }
    (format!("{}\n{defines}#line 1\n{}", include_str!("prelude.cuh"), program.source), options)
}

/// Machine code for one compute capability. Unlike PTX, it loads on a driver that is older than NVRTC.
pub fn compile(program: &Program, architecture: u32) -> Result<Vec<u8>> {
    let begun = Instant::now();
    let (cubin, log) = compile_with_log(program, architecture)?;
    tracing::debug!("compiled {} in {:.1} s", program.name, begun.elapsed().as_secs_f64());
    if !log.is_empty() {
        tracing::debug!("NVRTC on {}: {log}", program.name);
    }
    Ok(cubin)
}

pub(crate) fn compile_with_log(program: &Program, architecture: u32) -> Result<(Vec<u8>, String)> {
    let nvrtc = Nvrtc::loaded_from(Library::Nvrtc)?;
    let (text, options) = inputs(program, target(architecture)?);
    let c_string = |text: String| CString::new(text).map_err(Error::invalid);
    let text = c_string(text)?;
    let name = c_string(format!("{}.cu", program.name))?;
    let options = options.into_iter().map(c_string).collect::<Result<Vec<_>>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

    let mut unit = Handle::NULL;
    BEGUN.fetch_add(1, Ordering::SeqCst);
    // SAFETY: the strings outlive the calls, each output is given the size that NVRTC asked for, and the unit is
    // destroyed once, after its last use. NVRTC refuses a null unit.
    let (code, log, cubin) = unsafe {
        let created =
            (nvrtc.nvrtcCreateProgram)(&mut unit, text.as_ptr(), name.as_ptr(), 0, Handle::NULL, Handle::NULL);
        let code = created.max((nvrtc.nvrtcCompileProgram)(unit, options.len() as c_int, options.as_ptr()));
        let outputs =
            [(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog), (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)];
        let [log, cubin] = outputs.map(|(get_size, get)| {
            let mut size = 0;
            get_size(unit, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                get(unit, bytes.as_mut_ptr());
            }
            bytes
        });
        (nvrtc.nvrtcDestroyProgram)(&mut unit);
        (code, log, cubin)
    };
    FINISHED.fetch_add(1, Ordering::SeqCst);
    let log = String::from_utf8_lossy(&log);
    let log = log.trim_matches(['\0', '\n']);
    if code != 0 || cubin.is_empty() {
        return Err(too_old(format_args!(
            "cannot compile {} for sm_{architecture} (code {code}): {log}",
            program.name
        )));
    }
    Ok((cubin, log.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::{Program, compile};
    use crate::cuda::stream::DELAY;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_good_source_and_names_the_line_of_bad_source() {
        crate::test_support::assert_compile([DELAY]);
        let error = compile(&Program::new("broken", "\nnonsense;"), 80).unwrap_err();
        assert!(error.to_string().contains("broken.cu(2)"), "{error}");
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_for_a_later_gpu_of_a_known_kind_and_names_the_wheel_for_any_other() {
        let before = super::compilations();
        assert_eq!([80, 90, 95].map(super::target), [Ok(80), Ok(90), Ok(90)]);
        assert!(compile(&DELAY, 95).unwrap().starts_with(b"\x7fELF"));
        assert!(super::compilations().begun > before.begun && super::compilations().finished > before.finished);
        assert!(compile(&DELAY, 990).unwrap_err().to_string().contains("pip install -U"));
    }
}
