// Repairs go through Airflow's own API, which checks the visitor's rights and records who did what.
const airflow = () => JSON.parse(main().dataset.airflow);

async function callAirflow(method, path, body) {
  const address = `${airflow().root}/api/v2/${path.map(encodeURIComponent).join("/")}`;
  const headers = { "Content-Type": "application/json", Accept: "application/json" };
  const response = await request(address, { method, headers, body: JSON.stringify(body) });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const dag = path[1];
  const known = {
    401: "Your login has ended. Reload this page.",
    403: `You may not run the DAG ${dag}. Ask someone who may.`,
    404: dag === airflow().retryDag && `Airflow has no DAG ${dag}. Copy dags/rayllm_retry.py to its DAG folder.`,
  };
  const said = typeof detail === "string" ? detail : JSON.stringify(detail);
  throw new Error(known[response.status] || `Airflow answered with status ${response.status}. ${said ?? ""}`);
}

async function runTheTaskAgain() {
  const { dag_id, run_id, task_id, map_index } = airflow().task;
  // A sensor runs beside the task and not after it, yet fails with it.
  const { tasks } = await callAirflow("GET", ["dags", dag_id, "tasks"]);
  const sensors = tasks.filter((one) => one.operator_name === "PartitionCheckpointSensor");
  await callAirflow("POST", ["dags", dag_id, "clearTaskInstances"], {
    dag_run_id: run_id,
    task_ids: [map_index < 0 ? task_id : [task_id, map_index], ...sensors.map((one) => one.task_id)],
    include_downstream: true,
    only_failed: true,
    dry_run: false,
  });
  location.reload();
}

async function unpause() {
  await callAirflow("PATCH", ["dags", airflow().task.dag_id], { is_paused: false });
  location.reload();
}

// A parameter's input, and the function that reads its value back.
function inputFor(name, schema, value) {
  const type = [schema.type].flat().find((one) => one !== "null");
  if (type === "boolean") {
    const box = element("input", { name, type: "checkbox", checked: Boolean(value) });
    return [box, () => box.checked];
  }
  const [show, read] = {
    array: [(names) => names.join("\n"), (text) => text.split("\n")],
    object: [JSON.stringify, JSON.parse],
    integer: [String, Number],
    number: [String, Number],
  }[type] ?? [String, String];
  const kind = read === Number ? { type: "number", step: type === "integer" ? 1 : "any", min: schema.minimum ?? "" } : {};
  const input = element(type === "array" ? "textarea" : "input", { name, ...kind, value: value == null ? "" : show(value) });
  if (type === "array") input.rows = Math.min(Math.max(value?.length ?? 0, 2), 12);
  return [input, () => (input.value.trim() ? read(input.value.trim()) : null)];
}

function confOf(readers) {
  return Object.fromEntries(
    Object.entries(readers).map(([name, read]) => {
      try {
        return [name, read()];
      } catch {
        throw new Error(`${name} must be JSON, as in its example.`);
      }
    }),
  );
}

async function drawTheRetryForm() {
  const form = document.getElementById("retry");
  if (!form) return;
  const { root, retryDag, failedTask } = airflow();
  const [values, advised] = [form.dataset.values, form.dataset.advised].map((text) => JSON.parse(text));
  const [button, readers] = [form.querySelector("button"), {}];
  let isPaused;

  async function start() {
    const conf = { ...confOf(readers), failed_task: failedTask };
    if (isPaused) await callAirflow("PATCH", ["dags", retryDag], { is_paused: false });
    const { tasks } = await callAirflow("GET", ["dags", retryDag, "tasks"]);
    const run = await callAirflow("POST", ["dags", retryDag, "dagRuns"], { logical_date: null, conf });
    const path = [retryDag, run.dag_run_id, tasks[0].task_id].map(encodeURIComponent).join("/");
    location.assign(`${root}/rayllm/report/${path}`);
  }

  await act(button, async () => {
    const { params, is_paused } = await callAirflow("GET", ["dags", retryDag, "details"]);
    const lacking = Object.keys(values).filter((name) => !(name in params));
    if (lacking.length) {
      throw new Error(`The DAG ${retryDag} lacks ${lacking.join(", ")}. Copy the current dags/rayllm_retry.py.`);
    }
    for (const [name, { schema, value, description }] of Object.entries(params)) {
      const [input, read] = inputFor(name, schema, values[name] ?? value);
      const field = element("label", { className: "field" }, element("code", {}, name), input);
      field.append(element("small", {}, description ?? ""));
      document.getElementById(name in values || advised.includes(name) ? "advised" : "others").append(field);
      readers[name] = read;
    }
    isPaused = is_paused;
    if (isPaused) button.textContent = "Unpause the DAG and start the retry";
  });
  button.disabled = !Object.keys(readers).length;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act(button, start);
  });
}
