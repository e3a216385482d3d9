//! Compiling CUDA C++ at run time. It needs no GPU.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use super::Program;
use super::driver::Handle;
use super::libraries::{self, Library};
use crate::{Error, ErrorKind, Result};

crate::library_functions! {
    struct Nvrtc {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Handle, Handle) -> c_int;
        fn nvrtcDestroyProgram(*mut Handle) -> c_int;
        fn nvrtcCompileProgram(Handle, c_int, *const *const c_char) -> c_int;
        fn nvrtcGetProgramLogSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Handle, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Handle, *mut u8) -> c_int;
    }
}

fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
    NVRTC.get_or_init(|| Nvrtc::bind(libraries::load(Library::Nvrtc)?)).as_ref().map_err(Error::clone)
}

/// NVRTC's major and minor version.
pub(crate) fn version() -> Result<(c_int, c_int)> {
    let (nvrtc, mut major, mut minor) = (nvrtc()?, 0, 0);
    // SAFETY: the pointers are to live integers, which is the call's one way to fail.
    unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
    Ok((major, minor))
}

/// The whole text and the options that NVRTC is given.
pub(super) fn inputs(program: &Program, architecture: u32) -> (String, Vec<String>) {
    // As options, defines would also reach NVRTC's built-in header, whose templates use names such as `T`.
    let (defines, own_options): (Vec<_>, Vec<_>) = program.options.iter().partition(|option| option.starts_with("-D"));
    let defines = defines.iter().map(|define| format!("#define {}\n", define[2..].replacen('=', " ", 1)));
    let text = format!("{}\n{}#line 1\n{}", include_str!("prelude.cuh"), String::from_iter(defines), program.source);
    let target = format!("--gpu-architecture=sm_{architecture}{}", if program.hopper_only { "a" } else { "" });
    let options = [target, "--std=c++17".into(), "--device-as-default-execution-space".into()];
    (text, options.into_iter().chain(own_options.into_iter().cloned()).collect())
}

/// Machine code for one compute capability. Unlike PTX, it loads on a driver that is older than NVRTC.
pub fn compile(program: &Program, architecture: u32) -> Result<Vec<u8>> {
    let (cubin, log) = compile_with_log(program, architecture)?;
    if !log.is_empty() {
        tracing::debug!("NVRTC on {}: {log}", program.name);
    }
    Ok(cubin)
}

pub(crate) fn compile_with_log(program: &Program, architecture: u32) -> Result<(Vec<u8>, String)> {
    let (nvrtc, (text, options)) = (nvrtc()?, inputs(program, architecture));
    let c_string = |text: String| CString::new(text).map_err(Error::invalid);
    let (text, name) = (c_string(text)?, c_string(format!("{}.cu", program.name))?);
    let options = options.into_iter().map(c_string).collect::<Result<Vec<_>>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

    let mut unit = Handle::NULL;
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
    let log = String::from_utf8_lossy(&log);
    let log = log.trim_matches(['\0', '\n']);
    if code != 0 || cubin.is_empty() {
        let ((major, minor), name) = (version()?, program.name);
        let message = format!("NVRTC {major}.{minor} cannot compile {name} for sm_{architecture} (code {code}): {log}");
        return Err(Error::new(ErrorKind::Device, message));
    }
    Ok((cubin, log.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::{Program, compile};

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_good_source_and_names_the_line_of_bad_source() {
        crate::test_support::assert_compile([crate::cuda::DELAY]);
        let error = compile(&Program::new("broken", "\nnonsense;"), 80).unwrap_err();
        assert!(error.to_string().contains("broken.cu(2)"), "{error}");
    }
}
