//! Tenure compiles a neural network to a static plan, and runs it through wgpu on any GPU. The plan fixes every byte
//! of device memory before the run.
//!
//! ```
//! use tenure::layers::{Conv2d, Linear, Through};
//! use tenure::{Array, Device, Executor, Options, RandomWeights, Tracer};
//!
//! let tracer = Tracer::new();
//! let image = tracer.input("image", [1, 3, 32, 32]);
//! let features = image.through("conv", Conv2d::new(8, 3)).relu().mean(&[2, 3], false);
//! tracer.output("scores", features.through("fc", Linear::new(10)).softmax(-1));
//!
//! let device = Device::best()?;
//! let program = tenure::compile(&tracer.finish()?, &Options::default(), device.target())?;
//! println!("this takes {}", program.plan().total_bytes());
//!
//! let mut executor = Executor::load(&program, &RandomWeights::default(), &device)?;
//! let outputs = executor.run(&[("image", Array::new([1, 3, 32, 32], vec![0.5; 3072])?)])?;
//! assert_eq!(outputs["scores"].shape(), [1, 10]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use tenure_compiler::*;
pub use tenure_data as data;
pub use tenure_models::{BUILTINS, Builtin, Checkpoint, RandomWeights, imagenet_labels, layers};
pub use tenure_runtime::{Adapter, Device, Error, Executor, Outputs, wgpu};
