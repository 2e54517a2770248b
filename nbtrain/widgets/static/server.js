// The routes that act on a run without its kernel. Front ends that are not served by Jupyter have none.

/** Whether the server did it. */
export async function askServer(runId, action, body = null) {
  try {
    const config = JSON.parse(document.getElementById("jupyter-config-data").textContent);
    const xsrf = document.cookie.match(/(?:^|; )_xsrf=([^;]*)/)?.[1];
    const headers = { ...(config.token && { Authorization: `token ${config.token}` }), ...(xsrf && { "X-XSRFToken": xsrf }) };
    const response = await fetch(`${config.baseUrl}nbtrain/api/runs/${runId}/${action}`, { method: "POST", body: body && JSON.stringify(body), headers, credentials: "same-origin" });
    return response.ok;
  } catch {
    return false;
  }
}
