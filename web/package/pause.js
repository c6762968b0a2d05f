const LONGEST_TASK_MS = 8;

/** Gives a function to await within long work, which lets the page have its turn now and then. */
export function pauses() {
  let resumed = performance.now();
  return async () => {
    if (performance.now() - resumed < LONGEST_TASK_MS) return;
    // A timer would take a second in a hidden tab.
    const { port1, port2 } = new MessageChannel();
    await new Promise((resolve) => {
      port1.onmessage = resolve;
      port2.postMessage(null);
    });
    port1.close();
    resumed = performance.now();
  };
}
