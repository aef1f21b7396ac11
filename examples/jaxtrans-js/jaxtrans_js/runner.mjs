// Reads a program and its arguments as JSON on stdin, and writes its results as the last line of stdout.
import { json } from "node:stream/consumers";

const request = await json(process.stdin);
const program = await import(`data:text/javascript;base64,${Buffer.from(request.source).toString("base64")}`);
const inputs = request.arguments.map(({ type, isScalar, data }) => {
  const array = new globalThis[type](new Uint8Array(Buffer.from(data, "base64")).buffer);
  return isScalar ? array[0] : array;
});

let reply;
try {
  const results = program[request.name](...inputs, ...request.sizes);
  reply = { results: results.map((x) => Buffer.from(x.buffer, x.byteOffset, x.byteLength).toString("base64")) };
} catch (error) {
  if (error.name !== "ProgramError") throw error;
  reply = { failure: error.message };
}
process.stdout.write(`\n${JSON.stringify(reply)}`);
