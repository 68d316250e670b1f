// The page stores its state in the URL fragment: #id=…&format=…&size=…&limit=…&dominated=1.
const SIZES = {
  synapses: { unit: "synapses", option: "--max-synapses", description: "trainable parameters" },
  macs: { unit: "multiply-adds", option: "--max-macs", description: "multiply-adds per prediction" },
  flash: { unit: "bytes of flash", option: "--max-flash", description: "bytes of integer C on a Cortex-M0+" },
  instructions: { unit: "instructions", option: "--max-instructions", description: "per prediction on a Cortex-M0+" },
  ram: { unit: "bytes of RAM", option: "--max-ram", description: "bytes of state and stack on a Cortex-M0+" },
  code_size: { unit: "code dimensions", option: "--max-code", description: "dimensions of the latent code" },
};
const sizeNames = Object.keys(run.picks);
const defaultSizeName = run.settings.objectives.find((name) => sizeNames.includes(name)) ?? "synapses";
const recommendedNetwork = run.networks.find(({ row }) => row.recommended);
const findNetwork = (id) => run.networks.find(({ row }) => `${row.id}` === `${id}`);

// Return the network that `Run.pick` gives for this limit, or undefined if none is within it.
function findPick(sizeName, limit) {
  if (limit === Infinity) return recommendedNetwork;
  const [, id] = run.picks[sizeName].findLast(([minLimit]) => minLimit <= limit) ?? [];
  return findNetwork(id);
}

// Return the networks that have `sizeName`, ascending, and those with a lower test_error than all before them.
function sortBySize(sizeName) {
  const networks = run.networks
    .filter(({ row }) => sizeName in row)
    .toSorted((a, b) => a.row[sizeName] - b.row[sizeName] || a.row.test_error - b.row.test_error);
  const front = [];
  for (const network of networks) {
    if (!front.length || network.row.test_error < front.at(-1).row.test_error) front.push(network);
  }
  return { networks, front };
}

// `selectedNetwork` is undefined if no network is within the limit. `notice` then says so.
function readState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const chooseValid = (name, values, defaultValue) => (values.includes(parameters.get(name)) ? parameters.get(name) : defaultValue);
  const format = chooseValid("format", Object.keys(run.formats), Object.keys(run.formats)[0]);
  const sizeName = chooseValid("size", sizeNames, defaultSizeName);
  const requestedLimit = Number.parseFloat(parameters.get("limit"));
  const limit = Number.isNaN(requestedLimit) ? Infinity : requestedLimit;
  const requestedId = parameters.get("id");
  const pickedNetwork = findPick(sizeName, limit);
  const selectedNetwork = findNetwork(requestedId) ?? pickedNetwork;
  const { networks, front } = sortBySize(sizeName);
  let notice = "";
  if (!selectedNetwork) {
    const minSize = formatCount(networks[0].row[sizeName]);
    notice = `No network has at most ${formatCount(limit)} ${SIZES[sizeName].unit}. The smallest has ${minSize}.`;
  } else if (requestedId && !findNetwork(requestedId)) {
    notice = `Network ${requestedId} is not in this report; a resumed search replaces networks. This is network ${selectedNetwork.row.id} instead.`;
  }
  const showDominated = parameters.has("dominated");
  const isVisible = (network) =>
    [selectedNetwork, pickedNetwork].includes(network) ||
    (network.row[sizeName] <= limit && (showDominated || front.includes(network)));
  const visibleNetworks = selectedNetwork ? networks.filter(isVisible) : front;
  if (selectedNetwork && !visibleNetworks.includes(selectedNetwork)) visibleNetworks.push(selectedNetwork);
  return { selectedNetwork, pickedNetwork, notice, format, sizeName, limit, showDominated, visibleNetworks, front };
}

// Merge `changes` into the URL fragment, and render at once. An empty value deletes its key.
function updateState(changes, { replacesHistory = false } = {}) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") parameters.delete(name);
    else parameters.set(name, value);
  }
  history[replacesHistory ? "replaceState" : "pushState"](null, "", `#${parameters}`);
  renderPage();
}
