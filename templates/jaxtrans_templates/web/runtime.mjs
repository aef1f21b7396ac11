// Calls a program that jaxtrans has translated, and that was built as WebAssembly. The build puts the program's own
// description after this text. It needs nothing else, in Node.js or in a browser.

// A complex number is two real ones, and a 16-bit float is its bits.
const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  complex64: Float32Array,
  complex128: Float64Array,
  float0: Uint8Array,
};
const CACHE_LINE = 64;
const MOST_BYTES = 2 ** 31 - 1;

const roundedUp = (bytes) => Math.ceil(bytes / CACHE_LINE) * CACHE_LINE;
// Unlike instanceof, this knows the arrays of other frames and contexts too.
const kindOf = (value) => Object.prototype.toString.call(value).slice(8, -1);

// Puts the leaves of `value` in their places. A tree is a leaf's position, null, an array, or a Map for an object.
function gatherLeaves(tree, value, path, leaves) {
  if (typeof tree === "number") {
    leaves[tree] = value;
  } else if (Array.isArray(tree)) {
    if (!Array.isArray(value) || value.length !== tree.length) {
      throw new TypeError(`${path} must be an array of ${tree.length} items`);
    }
    tree.forEach((child, i) => gatherLeaves(child, value[i], `${path}[${i}]`, leaves));
  } else if (tree !== null) {
    const keys = kindOf(value) === "Object" ? Object.keys(value) : null;
    if (keys?.length !== tree.size || !keys.every((key) => tree.has(key))) {
      throw new TypeError(`${path} must be an object with the keys ${JSON.stringify([...tree.keys()])}`);
    }
    tree.forEach((child, key) => gatherLeaves(child, value[key], `${path}[${JSON.stringify(key)}]`, leaves));
  }
}

function treeOf(tree, leaves) {
  if (tree === null) return null;
  if (typeof tree === "number") return leaves[tree];
  if (Array.isArray(tree)) return tree.map((child) => treeOf(child, leaves));
  return Object.fromEntries([...tree].map(([key, child]) => [key, treeOf(child, leaves)]));
}

function scalarAsArray(leaf, value) {
  const array = new ARRAYS[leaf.dtype](1);
  const isFloat = leaf.dtype.startsWith("float");
  const isWhole = Number.isSafeInteger(value) || typeof value === "bigint";
  if (!(isFloat ? typeof value === "number" : leaf.dtype === "bool" ? typeof value === "boolean" : isWhole)) {
    throw new TypeError(`${leaf.path} must be a scalar of the type ${leaf.dtype}, not the ${kindOf(value)} ${value}`);
  }
  array[0] = typeof array[0] === "bigint" ? BigInt(value) : Number(value);
  if (!isFloat && BigInt(array[0]) !== BigInt(value)) {
    throw new RangeError(`${leaf.path} is ${value}, which does not fit ${leaf.dtype}`);
  }
  return array;
}

function asArray(leaf, value) {
  if (leaf.dtype === "float0") return new Uint8Array(0);
  if (leaf.isScalar) return scalarAsArray(leaf, value);
  const wanted = ARRAYS[leaf.dtype].name;
  if (kindOf(value) !== wanted) {
    throw new TypeError(`${leaf.path} must be a ${wanted}, for ${leaf.type}, not a ${kindOf(value)}`);
  }
  if (leaf.dtype === "bool" && value.some((element) => element > 1)) {
    throw new RangeError(`${leaf.path} holds bools, so each element must be 0 or 1`);
  }
  return value;
}

// The value of one symbolic size at which a leaf has this length. Undefined if another would do as well.
function solveSize(leaf, length, sizes, unknown) {
  const lengthAt = (value) => leaf.length(Object.assign([...sizes], { [unknown]: value }));
  let low = 1;
  for (let high = MOST_BYTES; low < high; ) {
    const middle = Math.floor((low + high) / 2);
    if (lengthAt(middle) < length) low = middle + 1;
    else high = middle;
  }
  return lengthAt(low + 1) > lengthAt(low) ? low : undefined;
}

// The symbolic sizes, from those that the caller has given and from the lengths of the arrays.
function findSizes(program, arrays, given = {}) {
  for (const [name, value] of Object.entries(given)) {
    if (!program.sizes.includes(name)) throw new TypeError(`${program.name} has no size ${name}`);
    if (!Number.isSafeInteger(value)) throw new TypeError(`the size ${name} must be an integer, not ${value}`);
  }
  const sizes = program.sizes.map((name) => (Object.hasOwn(given, name) ? given[name] : undefined));
  for (let round = 0; round < sizes.length && sizes.includes(undefined); ++round) {
    program.inputs.forEach((leaf, k) => {
      const unknown = (leaf.tells ?? []).filter((size) => sizes[size] === undefined);
      if (unknown.length === 1) sizes[unknown[0]] = solveSize(leaf, arrays[k].length, sizes, unknown[0]);
    });
  }
  if (sizes.includes(undefined)) {
    const name = program.sizes[sizes.indexOf(undefined)];
    throw new TypeError(`the arrays' lengths do not tell the size ${name}: pass { ${name}: ... } as the last argument`);
  }
  return sizes;
}

// The built program, and its memory.
class Instance {
  #line = [];
  #block = 0;
  #blockBytes = 0;

  static async create(program, bytes) {
    const instance = new Instance();
    const module = await WebAssembly.compile(bytes);
    const imports = {};
    // Of all that the C library could ask of a system, programs only print.
    for (const { module: space, name } of WebAssembly.Module.imports(module)) {
      const refuse = () => {
        throw new Error(`${program.name} has called ${name}, which WebAssembly lacks here`);
      };
      const known = { fd_write: instance.#print.bind(instance), emscripten_notify_memory_growth() {} };
      (imports[space] ??= {})[name] = known[name] ?? refuse;
    }
    instance.exports = (await WebAssembly.instantiate(module, imports)).exports;
    instance.exports._initialize?.();
    instance.program = program;
    return instance;
  }

  // A view is good until the next allocation.
  view(Kind, address, length) {
    return new Kind(this.exports.memory.buffer, address, length);
  }

  call(companion, ...values) {
    return this.exports[`${this.program.symbol}_${companion}`](...values);
  }

  require(status, Failure, prefix = "") {
    if (status === 0) return;
    const text = this.view(Uint8Array, this.call("message", status));
    throw new Failure(prefix + new TextDecoder().decode(text.subarray(0, text.indexOf(0))));
  }

  allocate(bytes) {
    const address = bytes <= MOST_BYTES ? this.exports.aligned_alloc(CACHE_LINE, roundedUp(bytes + 1)) : 0;
    if (!address) throw new RangeError(`WebAssembly has no room for the ${bytes} bytes that ${this.program.name} needs`);
    return address;
  }

  // The memory of a call, which the next one uses again.
  block(bytes) {
    if (!this.#block || bytes > this.#blockBytes) {
      this.exports.free(this.#block);
      this.#block = 0;
      this.#block = this.allocate(bytes);
      this.#blockBytes = bytes;
    }
    return this.#block;
  }

  setWeights(bytes) {
    const file = this.allocate(bytes.length);
    this.view(Uint8Array, file).set(bytes);
    this.require(this.call("check_weights", file, bytes.length), Error, "cannot use the weights: ");
    this.weights = this.allocate(this.call("prepared_bytes"));
    this.require(this.call("prepare", file, this.weights), Error, "cannot use the weights: ");
    this.exports.free(file);
  }

  #print(stream, pieces, count, written) {
    const bounds = this.view(Uint32Array, pieces, 2 * count);
    let total = 0;
    for (let k = 0; k < count; total += bounds[2 * k++ + 1]) {
      for (const byte of this.view(Uint8Array, bounds[2 * k], bounds[2 * k + 1])) {
        if (byte === 10) console.log(new TextDecoder().decode(Uint8Array.from(this.#line.splice(0))));
        else this.#line.push(byte);
      }
    }
    this.view(Uint32Array, written, 1)[0] = total;
    return 0;
  }
}

// Where the arrays of one call lie in the module's memory.
class Frame {
  constructor(instance, sizes) {
    const { inputs, outputs } = instance.program;
    const longSizes = sizes.map(BigInt);
    // First come the sizes, then the addresses of the arguments, the weights and the results, and then those arrays.
    let bytes = roundedUp(8 * sizes.length + 4 * (inputs.length + 1 + outputs.length));
    const place = (leaf) => {
      const [Kind, offset, length] = [ARRAYS[leaf.dtype], bytes, leaf.length(sizes)];
      bytes += roundedUp(length * Kind.BYTES_PER_ELEMENT);
      return (block) => instance.view(Kind, block + offset, length);
    };
    const places = [inputs.map(place), outputs.map(place)];
    const block = instance.block(bytes + (instance.call("workspace_bytes", ...longSizes) >>> 0));
    [this.inputs, this.outputs] = places.map((group) => group.map((viewIn) => viewIn(block)));
    const addresses = (views) => views.map((view) => view.byteOffset);
    const table = [...addresses(this.inputs), instance.weights ?? 0, ...addresses(this.outputs)];
    const first = block + 8 * sizes.length;
    instance.view(BigInt64Array, block, sizes.length).set(longSizes);
    instance.view(Uint32Array, first, table.length).set(table);
    this.sizes = sizes;
    this.pointers = [first, first + 4 * (inputs.length + 1), block, block + bytes];
  }
}

// The arguments as flat arrays, and the symbolic sizes. It throws unless the program takes them.
function checked(instance, values) {
  const { name, parameters, inputs, sizes: sizeNames } = instance.program;
  const extra = values.length - parameters.length;
  if (extra < 0 || extra > (sizeNames.length ? 1 : 0)) {
    const names = parameters.map(([path]) => path).join(", ");
    throw new TypeError(`${name} takes (${names}), but got ${values.length} arguments`);
  }
  const leaves = [];
  parameters.forEach(([path, tree], k) => gatherLeaves(tree, values[k], path, leaves));
  const arrays = inputs.map((leaf, k) => asArray(leaf, leaves[k]));
  const sizes = findSizes(instance.program, arrays, values[parameters.length]);
  const known = () => sizeNames.map((size, k) => `${size} = ${sizes[k]}`).join(", ");
  inputs.forEach((leaf, k) => {
    if (arrays[k].length === leaf.length(sizes)) return;
    const wanted = `${leaf.type} has ${leaf.length(sizes)}${sizes.length ? ` for ${known()}` : ""}`;
    throw new RangeError(`${leaf.path} has ${arrays[k].length} elements, but ${wanted}`);
  });
  const status = sizes.length ? instance.call("check_sizes", ...sizes.map(BigInt)) : 0;
  if (status !== 0) instance.require(status, RangeError, `${known()}: `);
  return [arrays, sizes];
}

// The function that `load` gives.
function functionOf(instance) {
  const { parameters, inputs, outputs, result } = instance.program;
  let frame;

  function enter(values) {
    const [arrays, sizes] = checked(instance, values);
    const isKept = frame?.sizes.every((size, k) => size === sizes[k]);
    const isInPlace = (k) => isKept && arrays[k] === frame.inputs[k];
    // Any other view of the module's memory could be overwritten before its turn.
    const { buffer } = instance.exports.memory;
    const sources = arrays.map((array, k) => (isInPlace(k) ? null : array.buffer === buffer ? array.slice() : array));
    if (!isKept) {
      frame = undefined; // Its memory is gone even if there is no room for the new one.
      frame = new Frame(instance, sizes);
    }
    sources.forEach((source, k) => source && frame.inputs[k].set(source));
  }

  function valueOf(leaf, view, copies) {
    if (leaf.dtype === "float0") return null;
    if (leaf.isScalar) return leaf.dtype === "bool" ? view[0] !== 0 : view[0];
    return copies ? view.slice() : view;
  }

  function run(values, copies) {
    enter(values);
    instance.require(instance.call("entry", ...frame.pointers), Error);
    return treeOf(result, outputs.map((leaf, k) => valueOf(leaf, frame.outputs[k], copies)));
  }

  return Object.assign((...values) => run(values, true), {
    inPlace: (...values) => run(values, false),
    place(...values) {
      enter(values);
      const leaves = inputs.map((leaf, k) => valueOf(leaf, frame.inputs[k], false));
      return [...parameters.map(([, tree]) => treeOf(tree, leaves)), ...values.slice(parameters.length)];
    },
  });
}

// `source` is bytes, or a URL. One that is relative starts from this module.
async function bytesOf(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (kindOf(source) === "ArrayBuffer") return new Uint8Array(source);
  const url = new URL(source, import.meta.url);
  if (url.protocol === "file:") {
    // A bundler would try to follow a literal.
    const files = "node:fs/promises";
    return (await import(/* webpackIgnore: true */ /* @vite-ignore */ files)).readFile(url);
  }
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot load ${url}: ${response.status} ${response.statusText}`);
  return new Uint8Array(await response.arrayBuffer());
}

// A weights file may only name the one beside it that several programs share.
async function weightsOf(source) {
  const bytes = await bytesOf(source);
  const link = /^\{"__metadata__":\{"weights_file":"([\w.]+)"/.exec(new TextDecoder().decode(bytes.subarray(8, 1024)));
  if (!link) return bytes;
  if (typeof source !== "string" && kindOf(source) !== "URL") throw new Error(`the weights are in ${link[1]}: pass that`);
  return bytesOf(new URL(link[1], new URL(source, import.meta.url)));
}

async function loadProgram(program, { wasm = `${program.name}.wasm`, weights = program.weights } = {}) {
  const [instance, weightBytes] = await Promise.all([
    bytesOf(wasm).then((bytes) => Instance.create(program, bytes)),
    program.weights && weightsOf(weights),
  ]);
  if (weightBytes) instance.setWeights(weightBytes);
  return { [program.exported]: functionOf(instance) };
}

