export class TenureError extends Error {
  name = "TenureError";

  constructor(code, message, options) {
    super(message, options);
    this.code = code;
  }
}
