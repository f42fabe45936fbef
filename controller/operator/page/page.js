const $ = (selector) => document.querySelector(selector);
let asked = null;

function call(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
  return fetch(path, { ...options, headers, signal: AbortSignal.timeout(30000) });
}

async function refresh() {
  let problem = "";
  try {
    const response = await call("board");
    $("#sign-in").hidden = ![401, 403].includes(response.status);
    if (response.ok) {
      const board = await response.text();
      const focused = $("main button:focus")?.dataset.question;
      if (!$("main button:active")) $("main").innerHTML = board; // or half a click would be lost
      [...document.querySelectorAll("main button")].find((button) => button.dataset.question === focused)?.focus({ preventScroll: true });
      document.title = `spar: ${$("main .banner h2").textContent}`;
    } else problem = (await response.json()).detail;
  } catch {
    problem = "The controller does not answer. What is shown here may be out of date.";
  }
  $("#lost").textContent = problem;
  $("#lost").hidden = !problem;
  $("main").classList.toggle("stale", Boolean(problem));
}

$("main").onclick = ({ target }) => {
  if (!target.dataset.kind) return;
  asked = { ...target.dataset };
  $("#question").textContent = asked.question;
  $("#reason").value = $("#refusal").textContent = "";
  $("dialog").showModal();
};

$("dialog form").onsubmit = async (event) => {
  event.preventDefault();
  $("#confirm").disabled = true;
  try {
    const body = JSON.stringify({ ...JSON.parse(asked.order), reason: $("#reason").value });
    const response = await call(`v1/${asked.kind}`, { method: "POST", body });
    if (response.ok) $("dialog").close();
    else $("#refusal").textContent = (await response.json()).detail;
  } catch {
    $("#refusal").textContent = "The controller did not answer. The audit trail will show whether it acted.";
  }
  $("#confirm").disabled = false;
  refresh();
};

$("#cancel").onclick = () => $("dialog").close();

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", encodeURI($("#token").value.trim()));
  $("#token").value = "";
  refresh();
};

(async function follow() {
  await refresh();
  setTimeout(follow, 1500);
})();
