//! `tenure-web-bindings BUILT.wasm FOLDER` writes `bindings.js` and `wasm.js`.
//!
//! It stands in for wasm-bindgen's command, so that Cargo.lock keeps the two at one version.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use wasm_bindgen_cli_support::Bindgen;

/// What the bindings would take from the page, and `runtime.js` gives them instead.
const SCOPE: &str = "self, queueMicrotask, OffscreenCanvas, TenureError";

fn main() -> Result<(), Box<dyn Error>> {
    let [built, folder]: [PathBuf; 2] =
        Vec::from_iter(env::args_os().skip(1).map(PathBuf::from)).try_into().or(Err("give a module and a folder"))?;
    let mut bindgen = Bindgen::new();
    bindgen.input_path(built).no_modules(true)?.remove_name_section(true).remove_producers_section(true);
    let mut output = bindgen.generate_output()?;
    // In a function, so that each model gets an instance of its own.
    let script = format!("export default ({{ {SCOPE} }}) => {{\n{}\nreturn wasm_bindgen;\n}};\n", output.js());
    fs::write(folder.join("bindings.js"), script)?;

    // Many bundlers lose a .wasm file, and none a script. Gzipped first, it is hardly larger than the file would be.
    let mut gzipped = GzEncoder::new(Vec::new(), Compression::best());
    gzipped.write_all(&output.wasm_mut().emit_wasm())?;
    let script = format!("export default \"{}\";\n", BASE64_STANDARD.encode(gzipped.finish()?));
    Ok(fs::write(folder.join("wasm.js"), script)?)
}
