use tenure_compiler::{Artifact, Options, OwnWeights, Shapes, Target, compile, onnx};

const MODEL: &str = "model.onnx";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={MODEL}");
    let graph =
        onnx::Model::open(MODEL)?.import_for_any_batch(&Shapes::default().input("input", [8, 3, 16, 16]), &[])?;
    let program = compile(&graph, &Options::default().any_batch(), &Target::portable())?;
    let mut bytes = Vec::new();
    Artifact::write(&mut bytes, &program, &OwnWeights, &[])?;
    Ok(std::fs::write(std::path::Path::new(&std::env::var("OUT_DIR")?).join("model.tenure"), bytes)?)
}
