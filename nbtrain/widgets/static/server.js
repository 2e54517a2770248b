// The route that stops a run without its kernel. Front ends that are not served by Jupyter have none.

export async function stopThroughServer(runId) {
  try {
    const config = JSON.parse(document.getElementById("jupyter-config-data").textContent);
    const xsrf = document.cookie.match(/(?:^|; )_xsrf=([^;]*)/)?.[1];
    const headers = { ...(config.token && { Authorization: `token ${config.token}` }), ...(xsrf && { "X-XSRFToken": xsrf }) };
    const response = await fetch(`${config.baseUrl}nbtrain/api/runs/${runId}/stop`, { method: "POST", headers, credentials: "same-origin" });
    return response.ok;
  } catch {
    return false;
  }
}
