// measure.py for the peers that run on Node, with the same arguments, passes and checks.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { echoed } from "./drivers/given.mjs";

// As in bench/model_server.py, which counts the prompts and payloads that it is sent.
const [PROMPT, PAYLOAD, DELTAS] = ["Question", "x".repeat(200), 70];

const [peer, url, data, ...size] = process.argv.slice(2);
const [sessions, turns, passes] = size.map(Number);

function kib(field) {
  return Number(readFileSync("/proc/self/status", "utf8").match(`${field}:\\s*(\\d+)`)[1]);
}

function cpuMs() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1000;
}

async function run(name, sessions, turns) {
  async function talk(_, number) {
    const prompts = Array.from({ length: turns }, (_, turn) => `${PROMPT} ${turn}`);
    for await (const deltas of converse(`${name}-${number}`, prompts)) {
      assert.equal(deltas, DELTAS, `a turn had ${deltas} text deltas`);
      clock.push(cpuMs());
    }
  }

  const [began, clock] = [performance.now(), [cpuMs()]];
  await Promise.all(Array.from({ length: sessions }, talk));
  const figures = {
    cpu_ms: (cpuMs() - clock[0]) / (sessions * turns),
    wall_s: (performance.now() - began) / 1000,
  };
  if (sessions === 1 && turns >= 20) {
    figures.first_ms = (clock[10] - clock[0]) / 10;
    figures.last_ms = (clock.at(-1) - clock.at(-11)) / 10;
  }
  return figures;
}

const { host } = await import(`./drivers/${peer.replaceAll("-", "_")}.mjs`);
const { converse, close } = await host(url, data);
await run("first", 1, 1);
globalThis.gc();
const resident = kib("VmRSS");
const runs = [await run(0, sessions, turns)];
const memory = { resident_kib: resident, session_kib: (kib("VmHWM") - resident) / sessions };
while (runs.length < passes) runs.push(await run(runs.length, sessions, turns));
await close?.();
assert.deepEqual(echoed, new Map([[PAYLOAD, passes * sessions * turns + 1]]));
const passes_ms = runs.map((each) => each.cpu_ms);
console.log(JSON.stringify({ ...runs.at(-1), ...memory, passes_ms }));
