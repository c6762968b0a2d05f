use tenure::{Array, Artifact, Device, Executor, wgpu};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The application's own device, which it might also draw with. `Device::best()` opens one instead.
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;

    let artifact = Artifact::from_bytes(include_bytes!(concat!(env!("OUT_DIR"), "/model.tenure")))?;
    let mut executor = Executor::new(&artifact, &Device::from_wgpu(device, queue))?;
    println!("planned memory: {}", artifact.plan().total_bytes());
    for batch in [1, 5, 20] {
        let outputs = executor.run(&[("input", Array::new([batch, 3, 16, 16], vec![0.5; batch * 768])?)])?;
        println!("{}", outputs["output"].ty());
    }
    Ok(())
}
